"""Serving models: for the duration of a `with` block, or on a cluster until they are replaced or stopped."""

import contextlib
import logging
import math
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from captionry import starter
from captionry.inference.ensemble import Paths, to_path_list
from captionry.storage.bundle_paths import MANIFEST, find_bundle, resolve_model_name
from captionry.storage.paths import Location, PathLike
from captionry.utils.errors import CaptionryError
from captionry.utils.events import Progress, forward_logs, ignore_event, with_log_forwarding
from captionry_jobs.runtime.cluster import Cluster, is_private
from captionry_jobs.runtime.resources import Resources
from captionry_jobs.runtime.storage_checks import require_visible
from captionry_serve.bundle_validation import validate_model
from captionry_serve.model_source import iterate_model_paths
from captionry_serve.settings import MAX_MODEL_NAME_LENGTH, ServerSettings

logger = logging.getLogger(__name__)

DEFAULT_HOST = "127.0.0.1"
APPLICATION_NAME = "captionry"
_POLL_INTERVAL_SECONDS = 0.2
_LOG_INTERVAL_SECONDS = 30

Models = Paths | Mapping[str, Paths]  # a path, a list of paths for an ensemble, or a mapping from names to either


@contextlib.contextmanager
def serving(
    models: Models,
    *,
    host: str = DEFAULT_HOST,
    port: int = 8000,
    cluster: Cluster | None = None,
    progress: Progress = ignore_event,
    **options: Any,
) -> Iterator[str]:
    """Serve `models` until the block ends, and yield the server's URL. Inside the block, `deploy` replaces them.

    `port=0` selects a free port. `options` are fields of `ServerSettings`.
    """
    with forward_logs(progress):
        settings = _parse_settings(models, options)
        port = _probe_port(host, port)
        settings.validate_host(host)
        _validate_models(settings)
        with contextlib.ExitStack() as stack:
            copy_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="captionry-served-"))
            stack.enter_context((cluster or Cluster("local")).connect())
            if is_private():  # a run may overwrite its bundle before a later replica loads it
                settings = settings.model_copy(update={"models": _copy_local_bundles(settings, Path(copy_directory))})
            stack.callback(_delete_application)
            yield _deploy_application(settings, host, port)


@with_log_forwarding
def deploy(
    models: Models,
    *,
    host: str = DEFAULT_HOST,
    port: int = 8000,
    cluster: Cluster | None = None,
    progress: Progress = ignore_event,
    **options: Any,
) -> str:
    """Start the server on a running cluster, or update it without dropping a request, and return its URL."""
    settings = _parse_settings(models, options)
    settings.validate_host(host)
    with _require_running_cluster(cluster).connect():
        return _deploy_application(settings, host, port or _probe_port(host, port))


def stop(cluster: Cluster | None = None, progress: Progress = ignore_event) -> None:
    """Stop the server that `deploy` started, after its in-flight requests have completed."""
    with forward_logs(progress), _require_running_cluster(cluster).connect():
        if not _delete_application():
            raise CaptionryError("This cluster is not serving Captionry.")


def assign_model_names(models: Sequence[Paths], names: Sequence[str] = ()) -> dict[str, Paths]:
    """Map a name to each model. Without `names`, a model is named after its run directories."""
    names = names or list(map(_derive_model_name, models))
    if len(set(names)) != len(models) or len(names) != len(models):
        raise CaptionryError(
            f"{len(models)} models require {len(models)} different names; got {list(names)}. "
            "Pass --name once for each model."
        )
    return dict(zip(names, models, strict=True))


def _derive_model_name(model: Paths) -> str:
    member_names = []
    for path in to_path_list(model):
        location = Location.from_uri(path)
        run_directory = location.parent if location.name == "model" else location
        member_names.append(re.sub(r"[^\w.+-]+", "-", run_directory.name).strip(".+-"))
    return "+".join(member_names)[:MAX_MODEL_NAME_LENGTH] or "model"


def _parse_settings(models: Models, options: dict[str, Any]) -> ServerSettings:
    models_by_name = models if isinstance(models, Mapping) else assign_model_names([models])
    values = {name: value for name, value in options.items() if value is not None}
    values["models"] = {
        name: list(map(resolve_model_name, to_path_list(paths))) for name, paths in models_by_name.items()
    }
    values["encoders"] = [str(Location.from_uri(directory)) for directory in to_path_list(values.get("encoders"))]
    return ServerSettings.parse(values, "Serving").with_key_from_environment()


def _validate_models(settings: ServerSettings) -> None:
    """Validate the bundles and fetch their encoders, so that an error is raised before Ray starts."""
    encoder_specs = {}
    for _, bundles, encoders in iterate_model_paths(settings):
        for manifest in validate_model(bundles, encoders):
            encoder_specs[manifest.encoder.key] = manifest.encoder
    for spec in encoder_specs.values():
        spec.fetch_directory()


def _copy_local_bundles(settings: ServerSettings, directory: Path) -> dict[str, list[str]]:
    """Return `settings.models` with each local bundle replaced by a copy in `directory`."""

    def copy_bundle(path: PathLike) -> str:
        bundle = find_bundle(path)
        if bundle.scheme:
            return str(path)
        return shutil.copytree(bundle.path, tempfile.mkdtemp(dir=directory), dirs_exist_ok=True)

    return {name: list(map(copy_bundle, to_path_list(paths))) for name, paths in settings.models.items()}


def _require_running_cluster(cluster: Cluster | None) -> Cluster:
    import ray

    cluster = cluster or Cluster()
    if cluster.target == "local" and not ray.is_initialized():
        raise CaptionryError("This command requires a running cluster. Specify one with --address.")
    return cluster


def _deploy_application(settings: ServerSettings, host: str, port: int) -> str:
    from ray import serve

    from captionry_serve.app import build_application
    from captionry_serve.ray_internals import LOW_OVERHEAD_ENVIRONMENT, PROXY_ENVIRONMENT, get_http_address

    settings = _resolve_resources(settings)
    application = build_application(settings)
    bundles = [path for paths in settings.models.values() for path in to_path_list(paths)]
    manifest_files = {f"the model {path}": find_bundle(path) / MANIFEST for path in bundles if path != starter.NAME}
    require_visible(manifest_files, "models")
    environment = PROXY_ENVIRONMENT | (LOW_OVERHEAD_ENVIRONMENT if is_private() else {})
    serve.start(
        http_options={"host": host, "port": port},
        controller_options={"runtime_env": {"env_vars": environment}},  # proxies and replicas inherit it
        logging_config={"enable_access_log": False},
    )
    actual_host, actual_port = get_http_address()
    if (actual_host, actual_port) != (host, port):
        logger.info(f"Serve is already running on {actual_host}:{actual_port}; ignoring {host}:{port}")
        settings.validate_host(actual_host)
    replica_resources = f"{settings.threads} CPU" + (f" + {settings.gpus:g} GPU" if settings.gpus else "")
    replica_range = f"{settings.min_replicas} to {settings.max_replicas}"
    logger.info(f"Loading {', '.join(settings.models)} on {replica_range} replicas of {replica_resources}")
    serve.run_many([serve.RunTarget(application, APPLICATION_NAME)], wait_for_applications_running=False)
    _wait_until_running()
    url_host = f"[{actual_host}]" if ":" in actual_host else actual_host
    return f"http://{url_host}:{actual_port}"


def _resolve_resources(settings: ServerSettings) -> ServerSettings:
    """Derive the unset resource settings from the size of the cluster."""
    explicit = settings.model_dump(exclude_unset=True)
    replica_capacity, cpus, gpus = Resources.from_cluster().plan_serving(explicit.get("cpus"), explicit.get("gpus"))
    if settings.min_replicas > replica_capacity:
        raise CaptionryError(
            f"Only {replica_capacity} replicas fit on the cluster; got min_replicas={settings.min_replicas}. "
            "Lower --min-replicas, --cpus or --gpus."
        )
    # A new replica starts before an old one stops. Where there is no spare capacity for it, each reserves half.
    reserved_fraction = 0.5 if replica_capacity == 1 or (is_private() and not gpus) else 1
    return settings.model_copy(
        update={
            "threads": settings.threads or max(1, math.ceil(cpus)),
            "max_replicas": settings.max_replicas or replica_capacity,
            "cpus": cpus * reserved_fraction,
            "gpus": gpus * reserved_fraction,
        }
    )


def _wait_until_running() -> None:
    import ray
    from ray import serve

    last_log_time = time.monotonic()
    while True:
        application = serve.status().applications[APPLICATION_NAME]
        if application.status == "RUNNING":
            return
        if application.status == "DEPLOY_FAILED":
            messages = [deployment.message for deployment in application.deployments.values() if deployment.message]
            message = messages[-1] if messages else application.message
            cause = message.strip().rpartition("\n")[2]  # the last line of a traceback
            raise CaptionryError(
                f"Deployment failed ({cause}). Existing replicas keep serving but will not be restarted. "
                "Fix the cause and deploy again."
            )
        if time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            free = ray.available_resources()
            logger.info(f"Waiting for a replica (free: {free.get('CPU', 0):g} CPU, {free.get('GPU', 0):g} GPU)")
        time.sleep(_POLL_INTERVAL_SECONDS)


def _delete_application() -> bool:
    """Delete the application after its in-flight requests have completed, and return whether it existed."""
    from ray import serve

    if APPLICATION_NAME not in serve.status().applications:
        return False
    serve.delete(APPLICATION_NAME)
    return True


def _probe_port(host: str, port: int) -> int:
    """Check that `port` can be bound, and return it. With `port=0`, return a free port."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return probe.getsockname()[1]
    except (OSError, OverflowError) as error:
        raise CaptionryError(f"Cannot listen on {host}:{port} ({error}). Choose another --port or --host.") from error
