"""Every private or undocumented Ray API that the jobs use. Review this module when upgrading Ray.

Each function imports what it needs, because importing Ray takes seconds and many commands never start it.
"""

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from captionry.utils.errors import CaptionryError
from captionry.utils.periodic import call_periodically
from captionry_jobs.runtime.overrides import override_attribute, override_environment

if TYPE_CHECKING:
    from ray.train import Result
    from ray.train.backend import Backend

SUPPORTED_RAY_VERSION = "2.61"  # pyproject.toml pins the same minor release
HEAD_NODE_RESOURCE = "node:__internal_head__"
RAYLET_PROCESS_NAME = "raylet"
JOB_CLIENT_LOGGER_NAMES = (
    "ray.dashboard.modules.dashboard_sdk",
    "ray.dashboard.modules.job.sdk",
    "ray._private.runtime_env",
)

_LOCAL_RAY_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to loopback, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    # These features cost start-up time and CPU. Only a dashboard or a preemptible node needs them.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}
_TRAIN_POLL_INTERVAL_VARIABLE = "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"
# The controller consumes one report per poll, so at the default of 2 seconds the final report would delay `fit`.
_TRAIN_POLL_INTERVAL_SECONDS = 0.5
_ABORT_TIMEOUT_SECONDS = 3
_CLEANUP_INTERVAL_SECONDS = 3


def require_supported_version() -> None:
    """Raise `CaptionryError` unless the installed Ray is the minor release that this module is written for."""
    import ray

    if not ray.__version__.startswith(f"{SUPPORTED_RAY_VERSION}."):
        raise CaptionryError(
            f"Captionry requires Ray {SUPPORTED_RAY_VERSION}.x; got {ray.__version__}. "
            f"Run: pip install 'ray=={SUPPORTED_RAY_VERSION}.*'"
        )


def is_submitted_job() -> bool:
    """Return whether Ray's Jobs API started this process."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def resolve_auto_address() -> str:
    """Return the address that `ray.init("auto")` would connect to."""
    from ray._private import services

    return services.get_ray_address_from_environment("auto", None)


def resolve_external_host(host: str) -> str:
    """Return the host that Ray connects to for `host`. It replaces loopback by the machine's external address."""
    from ray._private import services

    return services.resolve_ip_for_localhost(host)


def use_loopback_address() -> contextlib.AbstractContextManager[None]:
    """Make Ray use loopback inside the block. Ray reads the matching environment variable only on import."""
    from ray._private import ray_constants

    return override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False)


def open_grpc_channel(address: str) -> Any:
    """Return a `grpc.Channel` with Ray's TLS and authentication settings."""
    from ray._private import grpc_utils, ray_constants

    return grpc_utils.init_grpc_channel(address, ray_constants.GLOBAL_GRPC_OPTIONS)


@contextlib.contextmanager
def isolate_local_ray() -> Iterator[None]:
    """Make a Ray that starts in this block bind to loopback, require a token, and contact no other host."""
    from ray._private import node, ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    with (
        # Without a token in the environment, Ray writes one to ~/.ray.
        override_environment(_LOCAL_RAY_ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}),
        use_loopback_address(),
        # Under `uv run`, Ray would copy the working directory, data included, and build an environment from it.
        override_attribute(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # Without a dashboard, the API server only collects usage statistics. It queries the cloud metadata
        # addresses even if those are disabled, and Ray has no setting to omit it.
        override_attribute(node.Node, "start_api_server", lambda *args, **kwargs: None),
    ):
        AuthenticationTokenLoader.instance().reset_cache()
        try:
            yield
        finally:
            AuthenticationTokenLoader.instance().reset_cache()


def list_autoscaler_node_groups() -> list[tuple[Mapping[str, float], int]]:
    """Return the resources per node and the maximum node count (negative if unlimited) of each node group."""
    from ray._private import state

    config = state.state.get_cluster_config()
    if not config:
        return []
    return [(group.resources, group.max_count) for group in config.node_group_configs]


def select_distributed_backend(worker_group: Any) -> str:
    """Return "nccl" if every worker of a Ray Train worker group has a usable GPU, else "gloo".

    With gloo, a worker whose reserved GPU is unusable can join the group and then report the cause.
    """
    import torch

    has_reserved_gpus = worker_group.get_resources_per_worker().get("GPU")
    return "nccl" if has_reserved_gpus and all(worker_group.execute(torch.cuda.is_available)) else "gloo"


def call_on_each_rank(worker_group: Any, function: Callable[[int], None]) -> None:
    """Call `function(rank)` concurrently on each worker of a Ray Train worker group."""
    import ray

    ray.get([worker_group.execute_single_async(rank, function, rank) for rank in range(len(worker_group))])


def create_tcp_backend_class() -> type[Backend]:
    """Return Ray Train's PyTorch backend, changed to use `select_distributed_backend`."""
    from ray.train.torch.config import _TorchBackend

    class TcpBackend(_TorchBackend):
        def on_start(self, worker_group: Any, backend_config: Any) -> None:
            backend = select_distributed_backend(worker_group)
            super().on_start(worker_group, dataclasses.replace(backend_config, backend=backend))

    return TcpBackend


def fit_torch_trainer(train_loop: Callable[[], None], *, has_dashboard: bool, **trainer_options: Any) -> Result:
    """Return `TorchTrainer(train_loop, **trainer_options).fit()`, but raise `KeyboardInterrupt` on Ctrl-C.

    Ray's SIGINT handler exits with status 0. Its placement group cleaner needs the dashboard, and delays shutdown
    while it looks for one, so `_remove_orphaned_placement_groups` replaces it unless `has_dashboard` is set.
    """
    import ray
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

    controllers: list[Any] = []

    class InterruptibleTrainer(TorchTrainer):
        def _register_sigint_handler(self, controller: Any) -> None:
            controllers.append(controller)

        def _create_default_callbacks(self) -> list[Any]:
            callbacks = super()._create_default_callbacks()  # type: ignore[misc]
            if has_dashboard:
                return callbacks
            return [callback for callback in callbacks if not isinstance(callback, PlacementGroupCleanerCallback)]

    poll_interval = os.environ.get(_TRAIN_POLL_INTERVAL_VARIABLE, str(_TRAIN_POLL_INTERVAL_SECONDS))
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(override_environment({_TRAIN_POLL_INTERVAL_VARIABLE: poll_interval}))
            if not has_dashboard:
                stack.enter_context(call_periodically(_remove_orphaned_placement_groups, _CLEANUP_INTERVAL_SECONDS))
            return InterruptibleTrainer(train_loop, **trainer_options).fit()
    except KeyboardInterrupt:
        for controller in controllers:  # checkpoints are atomic, so the workers may stop at any point
            ray.wait([controller.abort.remote()], timeout=_ABORT_TIMEOUT_SECONDS)
            ray.kill(controller)
        raise
    finally:
        controllers.clear()  # the class is in a reference cycle, and would keep the controller actor alive


def _remove_orphaned_placement_groups() -> None:
    """Release the resources of dead Train controllers, which another trainer would otherwise wait for forever."""
    import ray
    from ray._private.state import state
    from ray.core.generated import gcs_pb2
    from ray.util.placement_group import PlacementGroup, remove_placement_group

    job_id = ray.JobID.from_hex(ray.get_runtime_context().get_job_id())
    dead_controller_ids = {
        bytes.fromhex(actor_id)
        for actor_id, actor in state.actor_table(None, job_id, "DEAD").items()
        if actor["ActorClassName"] == "TrainController"
    }
    # The public placement group table omits the creator.
    for row in state._connect_and_get_accessor().get_placement_group_table():
        group = gcs_pb2.PlacementGroupTableData.FromString(row)  # type: ignore[attr-defined]
        if group.creator_actor_id in dead_controller_ids and group.state != group.REMOVED:
            remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.placement_group_id)))
