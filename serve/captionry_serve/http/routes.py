"""The FastAPI application of the gateway."""

import asyncio
import hmac
from typing import Annotated, Any, Protocol

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from captionry import __version__
from captionry_serve.http import pages
from captionry_serve.http.metrics import CLIENT_CLOSED_REQUEST, GatewayMetrics
from captionry_serve.http.openapi import UPLOAD_BODY, UPLOAD_PARAMETERS
from captionry_serve.http.schemas import (
    BatchResponse,
    CaptionResponse,
    ErrorResponse,
    GeneratedText,
    ModelInfo,
    ModelList,
    ReplicaStatus,
    RequestError,
)
from captionry_serve.http.uploads import Upload, read_upload
from captionry_serve.limits import RETRY_AFTER_HEADERS, BodyLimitMiddleware
from captionry_serve.settings import AccessSettings, hash_api_key, is_loopback

_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorResponse, "description": "Invalid input, an unknown model, or an invalid API key"},
    503: {"model": ErrorResponse, "description": "Overloaded. Retry-After gives the delay in seconds."},
}


class Backend(Protocol):
    async def caption_image(
        self, model_name: str | None, image: bytes, overrides: dict[str, Any]
    ) -> CaptionResponse | RequestError: ...

    async def list_models(self) -> list[ModelInfo]: ...

    async def get_replica_status(self) -> ReplicaStatus: ...


def build_api(backend: Backend, access: AccessSettings, gateway_id: str) -> FastAPI:
    # FastAPI's built-in documentation pages load scripts from other origins.
    api = FastAPI(title="Captionry", version=__version__, docs_url=None, redoc_url=None)
    metrics = GatewayMetrics(gateway_id)

    async def authenticate_request(
        request: Request, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
    ) -> None:
        if access.api_key_sha256:
            if not (bearer and hmac.compare_digest(hash_api_key(bearer.credentials), access.api_key_sha256)):
                detail = "The API key is missing or invalid. Send the header: Authorization: Bearer KEY"
                raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        # DNS rebinding and reverse proxies reach a loopback address under another host name.
        elif not (access.no_auth or is_loopback(request.url.hostname or "")):
            raise HTTPException(403, "Without an API key, this server responds only as localhost or 127.0.0.1.")

    api.include_router(_build_health_router(backend))
    api.include_router(
        _build_model_router(backend, metrics), dependencies=[Depends(authenticate_request)], responses=_ERROR_RESPONSES
    )
    api.include_router(pages.router)
    api.add_exception_handler(HTTPException, _handle_http_exception)
    api.add_exception_handler(ClientDisconnect, lambda *_: Response(status_code=CLIENT_CLOSED_REQUEST))
    api.add_middleware(BodyLimitMiddleware)
    api.add_middleware(metrics.instrument_app)
    return api


def _build_model_router(backend: Backend, metrics: GatewayMetrics) -> APIRouter:
    """Build the routes that require authentication. A route's `name` determines its OpenAPI operation ID."""
    router = APIRouter()

    async def caption_upload(upload: Upload, model: Any) -> list[CaptionResponse | RequestError]:
        """Return a result for each image. If every image fails, raise the first error instead."""
        model_name = None if model is None else str(model)
        tasks = [
            asyncio.ensure_future(backend.caption_image(model_name, image, upload.options)) for image in upload.images
        ]
        try:
            results = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        for result in results:
            metrics.record_result(result)
        errors = [result for result in results if isinstance(result, RequestError)]
        if len(errors) == len(results):
            raise HTTPException(errors[0].status, errors[0].detail)
        return results

    @router.post(
        "/caption", name="caption", openapi_extra={"parameters": UPLOAD_PARAMETERS, "requestBody": UPLOAD_BODY}
    )
    async def caption_images(request: Request) -> CaptionResponse | BatchResponse:
        """Caption an image. With several files, or a field named `images`, the response is a list of `results`."""
        upload = await read_upload(request)
        model = upload.options.pop("model", None)
        responses = [
            result if isinstance(result, CaptionResponse) else ErrorResponse(error=result.detail)
            for result in await caption_upload(upload, model)
        ]
        if isinstance(responses[0], CaptionResponse) and not upload.is_batch:
            return responses[0]
        return BatchResponse(results=responses)

    @router.post("/models/{name}", name="image_to_text", openapi_extra={"requestBody": UPLOAD_BODY})
    async def generate_text(name: str, request: Request) -> list[GeneratedText]:
        """Caption one image, in the format of `huggingface_hub.InferenceClient`. The options are those of /caption."""
        upload = await read_upload(request)
        if upload.is_batch:
            raise HTTPException(400, "This route accepts one image. Send several images to /caption.")
        (response,) = await caption_upload(upload, name)
        assert isinstance(response, CaptionResponse)
        return [GeneratedText(generated_text=candidate.caption) for candidate in (response, *response.alternatives)]

    @router.get("/models", name="models")
    async def list_models() -> ModelList:
        """List the models that a replica has loaded."""
        return ModelList(models=await backend.list_models())

    @router.get("/metrics", name="prometheus", response_class=Response)
    async def get_metrics() -> Response:
        """Return the metrics in Prometheus's text format."""
        status = await backend.get_replica_status()
        return Response(metrics.render_text(status.running_count), media_type=CONTENT_TYPE_LATEST)

    return router


def _build_health_router(backend: Backend) -> APIRouter:
    router = APIRouter()

    @router.get("/healthz", name="health")
    async def check_liveness() -> dict[str, str]:
        """Succeeds while the gateway is running."""
        return {"status": "ok"}

    @router.get(
        "/readyz", name="readiness", responses={503: {"model": ErrorResponse, "description": "No replica is ready"}}
    )
    async def check_readiness() -> dict[str, int]:
        """Succeeds if a replica is ready, or if the server has scaled to zero replicas."""
        status = await backend.get_replica_status()
        if not status.is_ready:
            raise HTTPException(503, "No replica is ready yet.", RETRY_AFTER_HEADERS)
        return {"replicas": status.running_count}

    return router


async def _handle_http_exception(request: Request, error: Any) -> Response:
    """Put the message in `error`, because Hugging Face's client does not display FastAPI's `detail`."""
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)
