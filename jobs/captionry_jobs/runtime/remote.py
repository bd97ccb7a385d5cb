"""Running model code on a worker, because a cluster's driver often has no GPU and little memory."""

import sys
from collections.abc import Callable

from captionry.utils.events import Progress
from captionry_jobs.runtime.cluster import is_private


def call_on_worker[Result](function: Callable[[Progress], Result], progress: Progress, description: str) -> Result:
    """Return `function(progress)`. If Ray is connected to a cluster, one of its workers computes it.

    `function` is pickled, so it must load its model from a path. It is called again if its worker is lost.
    `description` is as in "decoding the test split".
    """
    if not is_connected_to_cluster():
        return function(progress)

    from captionry_jobs.runtime.tasks import run_task

    return run_task(function, progress, description)


def is_connected_to_cluster() -> bool:
    """Return whether a Ray other than a private one is connected, without importing Ray, which takes seconds."""
    ray = sys.modules.get("ray")
    return ray is not None and ray.is_initialized() and not is_private()
