"""The ingress deployment. It imports no model code, so it starts quickly and uses little memory."""

import asyncio
from typing import Any

import ray
from fastapi import FastAPI, HTTPException
from ray import serve
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from captionry_serve.http.routes import build_api
from captionry_serve.http.schemas import CaptionResponse, ModelInfo, ReplicaStatus, RequestError
from captionry_serve.limits import OVERLOAD_MESSAGE, RETRY_AFTER_HEADERS
from captionry_serve.ray_internals import get_http_address, restrict_grpc_to_loopback
from captionry_serve.settings import AccessSettings

REPLICA_DEPLOYMENT_NAME = "Replica"

_MAX_ATTEMPTS = 3  # an image that crashes replicas must not reach all of them
_REQUEST_TIMEOUT_SECONDS = 300  # the first replica may have to download its encoder


class Gateway:
    def __init__(self, replicas: DeploymentHandle, access: AccessSettings) -> None:
        restrict_grpc_to_loopback()
        # `replicas` uses the transport of the process that deployed it. A new handle uses that of this process.
        self._replicas = serve.get_deployment_handle(replicas.deployment_name)
        self._access = access.with_key_from_environment()
        host, _ = get_http_address()
        self._access.validate_host(host)
        self._context = serve.get_replica_context()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_api(self, self._access, self._context.replica_id.unique_id)

    async def caption_image(
        self, model_name: str | None, image: bytes, overrides: dict[str, Any]
    ) -> CaptionResponse | RequestError:
        return await self._call_replica("caption_image", model_name, image, overrides)

    async def list_models(self) -> list[ModelInfo]:
        return await self._call_replica("list_models")

    async def get_replica_status(self) -> ReplicaStatus:
        serve_status = await asyncio.to_thread(serve.status)
        deployment = serve_status.applications[self._context.app_name].deployments[REPLICA_DEPLOYMENT_NAME]
        running_count = sum(count for state, count in deployment.replica_states.items() if state == "RUNNING")
        is_healthy = deployment.status in ("HEALTHY", "UPSCALING", "DOWNSCALING")
        is_scaled_to_zero = is_healthy and not deployment.replica_states
        return ReplicaStatus(running_count, is_ready=running_count > 0 or is_scaled_to_zero)

    async def _call_replica(self, method_name: str, *arguments: Any) -> Any:
        """Call a method of `Replica`, and retry if the replica dies. Raises a 503 if no replica responds."""
        try:
            async with asyncio.timeout(_REQUEST_TIMEOUT_SECONDS):
                for _ in range(_MAX_ATTEMPTS):
                    try:
                        return await getattr(self._replicas, method_name).remote(*arguments)
                    except ray.exceptions.RayActorError:
                        continue
            detail = f"{_MAX_ATTEMPTS} replicas died while processing this request. They may have run out of memory."
        except BackPressureError:
            detail = OVERLOAD_MESSAGE
        except DeploymentUnavailableError, TimeoutError:
            detail = "No replica is ready. Run `serve status` on the cluster for the cause."
        raise HTTPException(503, detail, RETRY_AFTER_HEADERS)
