"""Progress output on standard error: bars on a terminal, and periodic lines in a log file."""

import os
import time

from tqdm import tqdm

from captionry.utils.events import Event, LogEvent, ProgressEvent

_LOG_INTERVAL_SECONDS = 15
_MIN_LOGGED_TASK_SECONDS = 1
_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n}/{total} [{elapsed}, {remaining} left, {rate_noinv_fmt}{postfix}]"
_LINE_FORMAT = _BAR_FORMAT.replace("|{bar}|", "")


class Console:
    """A `Progress` callback that prints log messages and progress bars."""

    def __init__(self) -> None:
        # The descriptor is duplicated because standard error is redirected to Ray's log file while Ray runs.
        self._stream = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
        self._bar: tqdm | None = None
        self._first_event: ProgressEvent | None = None  # of the current task
        self._start_time = 0.0
        self._last_print_time = 0.0

    def __call__(self, event: Event) -> None:
        if isinstance(event, LogEvent):
            tqdm.write(event.text, file=self._stream)
        elif isinstance(event, ProgressEvent):
            self._update_task(event)

    def close(self) -> None:
        """End the current task. The console remains usable."""
        if self._bar is not None:
            self._bar.close()
        self._bar = None
        self._first_event = None

    def _update_task(self, event: ProgressEvent) -> None:
        if self._first_event is None or self._first_event.task != event.task:
            self._start_task(event)
        if self._bar is None:
            self._print_line_if_due(event)
        else:
            self._bar.set_postfix_str(event.detail, refresh=False)
            self._bar.update(event.done - self._bar.n)
        if event.done == event.total:
            self.close()

    def _start_task(self, event: ProgressEvent) -> None:
        self.close()
        self._first_event = event
        self._start_time = time.monotonic()
        self._last_print_time = self._start_time
        if self._stream.isatty():
            self._bar = tqdm(
                desc=event.task,
                initial=event.done,
                total=event.total,
                unit=f" {event.unit}",
                file=self._stream,
                bar_format=_BAR_FORMAT,
                smoothing=0,
                dynamic_ncols=True,
            )

    def _print_line_if_due(self, event: ProgressEvent) -> None:
        assert self._first_event is not None
        now = time.monotonic()
        elapsed_seconds = now - self._start_time
        is_final_line = event.done == event.total and elapsed_seconds >= _MIN_LOGGED_TASK_SECONDS
        if not is_final_line and now - self._last_print_time < _LOG_INTERVAL_SECONDS:
            return
        self._last_print_time = now
        line = tqdm.format_meter(
            event.done,
            event.total,
            elapsed_seconds,
            prefix=event.task,
            unit=f" {event.unit}",
            bar_format=_LINE_FORMAT,
            postfix=event.detail,
            initial=self._first_event.done,
        )
        print(line, file=self._stream, flush=True)
