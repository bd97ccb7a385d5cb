"""Forwarding from Ray workers to the driver, and cancellation in the opposite direction.

One queue keeps the workers' messages in order. The driver delivers each type to a separate channel: logs to `logging`,
progress to a `Progress`, and trainer events to a `TrainerCallback`.
"""

import contextlib
import logging
import re
import textwrap
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

import ray

from captionry.training.callbacks import MetricsEvent, TrainerCallback, ValidationEvent
from captionry.utils.errors import CaptionryError
from captionry.utils.events import Event, LogEvent, Progress, ProgressEvent
from captionry_jobs.runtime.recovery import WorkerLostError

logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.2
_IDLE_NOTICE_INTERVAL_SECONDS = 30
_MAX_ERROR_LENGTH = 160

type _Message = LogEvent | ProgressEvent | MetricsEvent | ValidationEvent | CaptionryError


class CancelledError(Exception):
    """The caller has cancelled this work."""


class _EventQueue:
    """The actor that buffers messages until the driver polls it."""

    def __init__(self) -> None:
        self._messages: list[_Message] = []
        self._is_open = True

    def put(self, message: _Message) -> bool:
        """Append `message`, and return whether the worker should continue."""
        self._messages.append(message)
        return self._is_open

    def drain(self) -> list[_Message]:
        messages = self._messages
        self._messages = []
        return messages

    def close(self) -> None:
        self._is_open = False


class EventSender(TrainerCallback):
    """A worker's `Progress` and `TrainerCallback`. Sending raises `CancelledError` once the driver has cancelled."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue

    def __call__(self, event: Event) -> None:
        self._send(event)

    def on_metrics(self, event: MetricsEvent) -> None:
        self._send(event)

    def on_validation(self, event: ValidationEvent) -> None:
        self._send(event)

    @contextlib.contextmanager
    def forward_errors(self) -> Iterator[None]:
        """Send a `CaptionryError` from the block to the driver, which raises it without Ray's wrapper."""
        try:
            yield
        except CaptionryError as error:
            ray.get(self._queue.put.remote(error))
            raise

    def _send(self, message: _Message) -> None:
        if not ray.get(self._queue.put.remote(message)):
            raise CancelledError


@contextlib.contextmanager
def forward_worker_events(
    progress: Progress, description: str, callback: TrainerCallback | None = None
) -> Iterator[EventSender]:
    """Yield a sender for workers, and deliver its messages. `description` is as in "training on 2 x 1 CPU".

    If a receiver raises, the workers stop at their next message and the block raises that error. Any failure of the
    block other than a forwarded `CaptionryError` becomes a `WorkerLostError`.
    """
    trainer_callback = callback or TrainerCallback()
    # On the driver's node, the queue outlives the loss of any worker's node.
    driver_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    queue: Any = ray.remote(_EventQueue).options(num_cpus=0, label_selector=driver_node).remote()
    errors: list[Exception] = []
    finished = threading.Event()

    def deliver_messages() -> None:
        try:
            for message in _poll_messages(queue, finished, description):
                match message:
                    case LogEvent():
                        logger.log(logging.WARNING if message.is_warning else logging.INFO, message.text)
                    case ProgressEvent():
                        progress(message)
                    case MetricsEvent():
                        trainer_callback.on_metrics(message)
                    case ValidationEvent():
                        trainer_callback.on_validation(message)
                    case CaptionryError():
                        errors.append(message)
        except Exception as error:
            errors.append(error)
            queue.close.remote()

    thread = threading.Thread(target=deliver_messages, daemon=True)
    thread.start()
    try:
        try:
            yield EventSender(queue)
        finally:
            finished.set()
            thread.join()
            ray.kill(queue)
    except Exception as error:
        if errors:
            raise errors[0] from error
        traceback.print_exception(error)  # the command line redirects this to Ray's log file
        raise WorkerLostError(f"A worker failed while {description} ({_summarize_error(error)}).") from error
    if errors:
        raise errors[0]


def _summarize_error(error: Exception) -> str:
    """Return the last line that names an exception. Ray's errors embed the worker's traceback."""
    lines = f"{type(error).__name__}: {error}".splitlines()
    error_lines = [line for line in lines if re.search(r"\w+Error\b", line)]
    return textwrap.shorten(error_lines[-1] if error_lines else lines[0], _MAX_ERROR_LENGTH)


def _poll_messages(queue: Any, finished: threading.Event, description: str) -> Iterator[_Message]:
    """Yield the queue's messages until `finished` is set, and a notice after each long interval without one."""
    last_message_time = time.monotonic()
    has_started = False
    is_last_poll = False
    while not is_last_poll:
        is_last_poll = finished.wait(_POLL_INTERVAL_SECONDS)
        for message in ray.get(queue.drain.remote()):
            last_message_time = time.monotonic()
            has_started = True
            yield message
        if time.monotonic() - last_message_time > _IDLE_NOTICE_INTERVAL_SECONDS:
            last_message_time = time.monotonic()
            if has_started:
                yield LogEvent(f"Still {description}")
            else:
                available = ray.available_resources()
                free_resources = f"{available.get('CPU', 0):g} CPU, {available.get('GPU', 0):g} GPU"
                yield LogEvent(f"Waiting to start {description} (free: {free_resources})", is_warning=True)
