"""Periodic work in a background thread."""

import contextlib
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def call_periodically(function: Callable[[], None], interval_seconds: float) -> Iterator[None]:
    """Call `function` after each `interval_seconds` until the block ends. No call is in progress afterwards."""
    stopped = threading.Event()

    def call_until_stopped() -> None:
        while not stopped.wait(interval_seconds):
            function()

    thread = threading.Thread(target=call_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
