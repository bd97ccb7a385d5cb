"""Signals, output streams and child processes of a driver that starts Ray."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from captionry_jobs.runtime.ray_internals import RAYLET_PROCESS_NAME

_EXIT_TIMEOUT_SECONDS = 10
# Standard input closes when the driver dies. psutil does not kill a later process that reuses a process id.
_WATCHDOG_SCRIPT = """
import contextlib, select, sys, psutil
raylet = psutil.Process(int(sys.argv[1]))
descendants = set()
timeout = 0
while not select.select([sys.stdin], [], [], timeout)[0]:
    with contextlib.suppress(psutil.Error):
        descendants = {*raylet.children(recursive=True), *filter(psutil.Process.is_running, descendants)}
    timeout = 1
for process in descendants:
    with contextlib.suppress(psutil.Error):
        process.kill()
"""


def shut_down_ray() -> None:
    """Call `ray.shutdown`, then kill the local raylet's descendants, which can otherwise take a minute to exit."""
    import ray

    raylet = _find_child_raylet()
    descendants: list[psutil.Process] = []
    if raylet:
        with contextlib.suppress(psutil.Error):
            descendants = raylet.children(recursive=True)
    ray.shutdown()
    _kill_processes(descendants)


@contextlib.contextmanager
def kill_ray_processes_on_error() -> Iterator[None]:
    """Wrap `ray.init`. If its node fails to start, `ray.shutdown` has no reference to the node's processes."""
    import ray

    ray_directory = str(Path(ray.__file__).parent)
    existing_children = set(psutil.Process().children())
    try:
        yield
    except Exception:
        ray_processes: list[psutil.Process] = []
        for child in set(psutil.Process().children()) - existing_children:
            with contextlib.suppress(psutil.Error):
                if any(ray_directory in argument for argument in child.cmdline()):  # else another thread started it
                    ray_processes += [child, *child.children(recursive=True)]
        _kill_processes(ray_processes)
        psutil.wait_procs(ray_processes, timeout=_EXIT_TIMEOUT_SECONDS)
        raise


@contextlib.contextmanager
def run_watchdog() -> Iterator[None]:
    """Kill the local raylet's descendants if this process gets SIGKILL inside the block.

    Ray's workers would otherwise keep running for seconds, and its agents for a minute.
    """
    raylet = _find_child_raylet()
    if raylet is None:
        yield
        return
    command = [sys.executable, "-c", _WATCHDOG_SCRIPT, str(raylet.pid)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


@contextlib.contextmanager
def preserve_signal_handlers(defer_sigint: bool) -> Iterator[None]:
    """Wrap `ray.init`, which replaces the SIGTERM handler, and leaks processes if SIGINT interrupts it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    deferred_signals: list[int] = []
    if defer_sigint:
        signal.signal(signal.SIGINT, lambda number, _: deferred_signals.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if deferred_signals:
            signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def redirect_output(log_file: Path) -> Iterator[None]:
    """Append standard output and error to `log_file`. This moves the descriptors, since Ray also writes from C++."""
    log_file.parent.mkdir(parents=True, exist_ok=True)
    streams = {1: sys.stdout, 2: sys.stderr}
    original_descriptors = {descriptor: os.dup(descriptor) for descriptor in streams}
    with log_file.open("ab") as log:
        for descriptor, stream in streams.items():
            stream.flush()
            os.dup2(log.fileno(), descriptor)
    try:
        yield
    finally:
        for descriptor, stream in streams.items():
            stream.flush()
            os.dup2(original_descriptors[descriptor], descriptor)
            os.close(original_descriptors[descriptor])


def _find_child_raylet() -> psutil.Process | None:
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.name() == RAYLET_PROCESS_NAME:
                return child
    return None


def _kill_processes(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
