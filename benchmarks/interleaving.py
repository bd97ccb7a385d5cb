"""Interleaving the measurements of several systems, so that a drift in the machine's speed affects them equally."""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Connection

import psutil

from benchmarks import measure

_SETTLING_SECONDS = 0.5  # overdue timers all fire when a process resumes

Measurements = Generator[tuple[str, float], None, None]  # a name and a value for each measurement


def run_interleaved(systems: list[Callable[[], Measurements]]) -> list[dict[str, list[float]]]:
    """Run each system in a new process, whose process tree is suspended between its measurements.

    Returns each system's values by name, and under "memory" its bytes after each measurement.
    """
    values_by_system: list[dict[str, list[float]]] = [{"memory": []} for _ in systems]
    with contextlib.ExitStack() as stack:
        iterators = [stack.enter_context(contextlib.closing(_iterate_measurements(system))) for system in systems]
        for results in zip(*iterators, strict=True):
            for values, (name, value, memory) in zip(values_by_system, results, strict=True):
                values.setdefault(name, []).append(value)
                values["memory"].append(memory)
    return values_by_system


def _iterate_measurements(system: Callable[[], Measurements]) -> Generator[tuple[str, float, int], None, None]:
    parent_pipe, child_pipe = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_run_worker, args=(system, child_pipe))
    process.start()
    child_pipe.close()
    try:
        while measurement := parent_pipe.recv():
            name, value = measurement
            processes = measure.get_process_tree(psutil.Process(process.pid))
            with _suspend_processes(processes):
                yield name, value, sum(measure.map_processes(processes, measure.get_proportional_memory))
            time.sleep(_SETTLING_SECONDS)
            parent_pipe.send(None)
    finally:
        parent_pipe.close()
        process.join()


def _run_worker(system: Callable[[], Measurements], pipe: Connection) -> None:
    with contextlib.closing(system()) as measurements, contextlib.suppress(EOFError):
        for measurement in measurements:
            pipe.send(measurement)
            pipe.recv()
        pipe.send(None)


@contextlib.contextmanager
def _suspend_processes(processes: list[psutil.Process]) -> Iterator[None]:
    try:
        measure.map_processes(processes, psutil.Process.suspend)
        yield
    finally:
        measure.map_processes(processes, psutil.Process.resume)
