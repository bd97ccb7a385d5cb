"""Progress reporting for long-running jobs. Events are plain values, so they can cross from a worker to the driver.

Messages go through `logging`. While a job runs, `forward_logs` also passes them to its `progress` as `LogEvent`s.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

LOGGER_NAMES = ("captionry", "captionry_jobs")


class LogEvent(NamedTuple):
    """A formatted log record."""

    text: str
    is_warning: bool = False  # shown even where informational messages are hidden


class ProgressEvent(NamedTuple):
    """`done` of `total` units of a task are finished."""

    task: str
    done: int
    total: int
    unit: str = "images"
    detail: str = ""


Event = LogEvent | ProgressEvent
Progress = Callable[[Event], None]


def ignore_event(event: Event) -> None:
    """Discard `event`. This is the default `Progress`."""


class _ForwardingHandler(logging.Handler):
    def __init__(self, progress: Progress) -> None:
        super().__init__(logging.INFO)
        self.progress = progress

    def handle(self, record: logging.LogRecord) -> bool:
        # The base class holds a lock here, which would block other threads' messages while `progress` runs.
        self.progress(LogEvent(record.getMessage(), record.levelno >= logging.WARNING))
        return True


@contextlib.contextmanager
def forward_logs(progress: Progress) -> Iterator[None]:
    """Pass Captionry's log records to `progress` inside the block. Nesting the same `progress` has no effect."""
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, LOGGER_NAMES):
            is_forwarded = any(getattr(handler, "progress", None) == progress for handler in logger.handlers)
            if is_forwarded or progress is ignore_event:
                continue
            handler = _ForwardingHandler(progress)
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
            if not logger.isEnabledFor(logging.INFO):
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.INFO)
        yield


def with_log_forwarding[**Parameters, Result](job: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Run `job` inside `forward_logs` of its keyword argument `progress`."""

    @functools.wraps(job)
    def run_job(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with forward_logs(kwargs.get("progress", ignore_event)):  # type: ignore[arg-type]
            return job(*args, **kwargs)

    return run_job
