"""Checks that every node can access the storage that its workers will use."""

import uuid

from captionry.storage.paths import Location
from captionry.utils.errors import CaptionryError, StorageError
from captionry.utils.formatting import get_first_line


def require_shared(store: Location, sample_image: Location | None = None) -> None:
    """Require that every node sees `store` and `sample_image`. On return, Ray has detected any node that just died."""
    probe_file = store / f".{uuid.uuid4().hex}.probe"
    files = {f"the store {store}": probe_file}
    if sample_image:
        files[f"the image {sample_image}"] = sample_image
    probe_file.write_bytes(b"")
    try:
        require_visible(files, "the data and --store")
    finally:
        probe_file.delete()


def require_visible(files: dict[str, Location], description: str) -> None:
    """Require that every other node sees `files`. Their keys and `description` appear in the error message."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    local_node_id = ray.get_runtime_context().get_node_id()
    nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != local_node_id]
    task = ray.remote(num_cpus=0, max_retries=0)(_find_missing_file)
    strategies = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    result_refs = [task.options(scheduling_strategy=strategy).remote(files) for strategy in strategies]
    for node, result_ref in zip(nodes, result_refs, strict=True):
        try:
            missing_file = ray.get(result_ref)
        except ray.exceptions.RayError:  # a dead node will run no worker
            continue
        if missing_file:
            raise CaptionryError(
                f"The node {node['NodeManagerHostname']} ({node['NodeManagerAddress']}) cannot see {missing_file}. "
                f"On several nodes, {description} must be on shared storage: s3:// with "
                "credentials on each node, or a file system mounted at the same path."
            )


def _find_missing_file(files: dict[str, Location]) -> str | None:
    for name, file in files.items():
        try:
            if not file.is_file():
                return name
        except (OSError, StorageError) as error:
            return f"{name} ({get_first_line(error)})"
    return None
