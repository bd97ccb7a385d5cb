"""The Serve application: an HTTP gateway in front of replicas that hold the models.

Serve does not retry a request whose replica dies. The gateway does, and it stays available while no replica runs.
"""

import math
import warnings
from typing import Any

from ray import serve
from ray.serve.config import AutoscalingConfig

from captionry_serve.gateway import REPLICA_DEPLOYMENT_NAME, Gateway
from captionry_serve.limits import MAX_REQUEST_IMAGES
from captionry_serve.model_source import Source, iterate_model_paths
from captionry_serve.ray_internals import HEAD_NODE_RESOURCES
from captionry_serve.replica import MAX_BATCH_SIZE, Replica
from captionry_serve.settings import AccessSettings, ServerSettings

# The gateway limits bytes and images instead of connections, so that slow uploads do not block other clients.
_MAX_GATEWAY_CONNECTIONS = 1000
_SHARED_DEPLOYMENT_OPTIONS: dict[str, Any] = {
    "max_surge_percent": 25,  # an old replica stops only after a new one is ready
    "graceful_shutdown_wait_loop_s": 0.5,
    "graceful_shutdown_timeout_s": 120,
    "backpressure_config": {"retry_after_s": 1},
    "logging_config": {"enable_access_log": False},
}


def build_application(settings: ServerSettings) -> serve.Application:
    """Build the application. Every bundle is validated first, so a damaged one never affects a running server."""
    sources = {
        name: Source.from_bundles(bundles, encoders) for name, bundles, encoders in iterate_model_paths(settings)
    }
    thread_count = settings.threads or max(1, math.ceil(settings.cpus))
    replicas = _create_replica_deployment(settings).bind(sources, thread_count)
    access = AccessSettings(api_key_sha256=settings.api_key_sha256, no_auth=settings.no_auth)
    return _create_gateway_deployment(settings).bind(replicas, access)


def from_config(arguments: dict[str, Any]) -> serve.Application:
    """Build the application from the `args` of a Serve config file or a RayService."""
    return build_application(ServerSettings.parse(arguments, "The application's args"))


def _create_replica_deployment(settings: ServerSettings) -> serve.Deployment:
    # Ray deprecates metrics_interval_s in favor of environment variables that it does not read yet.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        autoscaling_config = AutoscalingConfig(
            min_replicas=settings.min_replicas,
            max_replicas=settings.max_replicas or max(1, settings.min_replicas),
            target_ongoing_requests=MAX_BATCH_SIZE / 2,
            metrics_interval_s=2,
            look_back_period_s=6,
            upscale_delay_s=4,
            downscale_delay_s=settings.scale_down_seconds,
        )
        return serve.deployment(
            Replica,
            name=REPLICA_DEPLOYMENT_NAME,
            autoscaling_config=autoscaling_config,
            max_ongoing_requests=2 * MAX_BATCH_SIZE,  # the next batch's images are decoded while this batch runs
            max_queued_requests=2 * MAX_REQUEST_IMAGES,
            health_check_period_s=2,
            # Every attempt would fail on a GPU that PyTorch cannot use. The limit ends once a replica has started.
            max_constructor_retry_count=1 if settings.gpus else 20,
            ray_actor_options={"num_cpus": settings.cpus, "num_gpus": settings.gpus},
            **_SHARED_DEPLOYMENT_OPTIONS,
        )


def _create_gateway_deployment(settings: ServerSettings) -> serve.Deployment:
    # A single gateway runs on the head node, which the autoscaler never removes.
    resources = dict(HEAD_NODE_RESOURCES) if settings.gateways == 1 else {}
    return serve.deployment(
        serve.ingress()(Gateway),
        num_replicas=settings.gateways,
        max_ongoing_requests=_MAX_GATEWAY_CONNECTIONS,
        max_queued_requests=_MAX_GATEWAY_CONNECTIONS,
        ray_actor_options={"num_cpus": 0, "resources": resources},
        **_SHARED_DEPLOYMENT_OPTIONS,
    )
