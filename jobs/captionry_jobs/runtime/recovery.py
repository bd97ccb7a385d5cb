"""Retrying work after the loss of a worker or a node.

Ray's retries cannot distinguish a lost worker from a diverged model, and on a cluster that has shrunk they wait forever
for the previous placement. Here each attempt plans a new placement and resumes from the store.
"""

import logging
from collections.abc import Callable

from captionry.utils.errors import CaptionryError
from captionry.utils.events import Event, Progress, ProgressEvent

logger = logging.getLogger(__name__)

_MAX_FAILURES_WITHOUT_PROGRESS = 3


class WorkerLostError(CaptionryError):
    """A worker died, or failed with an error that may be transient."""


def run_with_retries[Result](attempt: Callable[[Progress], Result], progress: Progress) -> Result:
    """Return `attempt(progress)`, retrying after `WorkerLostError` for as long as the attempts make progress."""
    max_done_by_task: dict[str, int] = {}
    failure_count = 0

    def track_progress(event: Event) -> None:
        nonlocal failure_count
        if isinstance(event, ProgressEvent) and event.done > max_done_by_task.get(event.task, 0):
            max_done_by_task[event.task] = event.done
            failure_count = 0
        progress(event)

    while True:
        try:
            return attempt(track_progress)
        except WorkerLostError as error:
            failure_count += 1
            if failure_count == _MAX_FAILURES_WITHOUT_PROGRESS:
                raise CaptionryError(
                    f"{error} {failure_count} consecutive attempts failed without progress. "
                    "Check that memory did not run out. The same command resumes."
                ) from error
            logger.warning(f"{error} Starting again from what is stored.")
