"""Each measurement has a new process, so that none inherits another's memory or warm caches."""

import contextlib
import json
import os
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import psutil

Table = Iterator[Sequence[str]]  # the heading, then the rows

_CALL = "import pickle, sys; function, arguments = pickle.load(sys.stdin.buffer); print('\\n', function(*arguments))"
# Reading a process's memory map takes CPU from what is measured, so the interval grows.
_MIN_SAMPLE_INTERVAL_SECONDS = 0.25
_MAX_SAMPLE_INTERVAL_SECONDS = 5.0


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int  # the proportional set size of the process and all that it started
    root_peak_bytes: int  # the resident size of the process alone
    cpu_seconds: dict[str, float]  # by the name of the process
    stdout: str

    @property
    def memory(self) -> str:
        return f"{self.peak_bytes / 1e9:.1f} GB"

    @property
    def results(self) -> dict[str, Any]:
        """The return value of the function passed to `run_function`."""
        return json.loads(self.stdout.splitlines()[-1])


def run_command(*arguments: object, cores: int | None = None) -> Measurement:
    """Measure a `captionry` command, on all cores or on the first `cores`."""
    return _measure(["-m", "captionry_jobs", *map(str, arguments)], b"", cores)


def run_function(function: Callable[..., dict[str, Any]], *arguments: object) -> Measurement:
    return _measure(["-c", _CALL], pickle.dumps((_as_json, (function, arguments))), None)


def measure_rate(work: Callable[[Any], int], items: Sequence[Any], warm_up: int = 2) -> float:
    """Return units a second. `work` returns the number of units in an item, once its results are on the host."""
    for item in items[:warm_up]:
        work(item)
    started = time.perf_counter()
    return sum(map(work, items[warm_up:])) / (time.perf_counter() - started)


def get_peak_resident_bytes() -> int:
    """Return the peak resident size of this process. Sampling would miss a short peak."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def get_process_tree(root: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return [root, *root.children(recursive=True)]
    return []


def map_processes(processes: list[psutil.Process], action: Callable[[psutil.Process], Any]) -> list[Any]:
    """Apply `action` to each process that is still running."""
    values = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            values.append(action(process))
    return values


def get_proportional_memory(process: psutil.Process) -> int:
    memory = process.memory_full_info()
    return getattr(memory, "pss", memory.uss)


def _as_json(function: Callable[..., dict[str, Any]], arguments: tuple[object, ...]) -> str:
    return json.dumps(function(*arguments))


def _measure(arguments: list[str], stdin: bytes, cores: int | None) -> Measurement:
    environment = os.environ | {"RAY_ADDRESS": "local"}
    if cores:
        environment["RAY_OVERRIDE_RESOURCES"] = json.dumps({"CPU": cores})
    peak = 0
    root_peak = 0
    by_name = defaultdict[str, float](float)
    by_id = defaultdict[int, float](float)
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started = time.perf_counter()
        with psutil.Popen(
            [sys.executable, *arguments], stdin=subprocess.PIPE, stdout=out, stderr=err, env=environment
        ) as root:
            if cores:
                root.cpu_affinity(root.cpu_affinity()[:cores])
            root.stdin.write(stdin)
            root.stdin.close()
            while not _ends_within(
                root,
                min(_MAX_SAMPLE_INTERVAL_SECONDS, _MIN_SAMPLE_INTERVAL_SECONDS + (time.perf_counter() - started) / 10),
            ):
                total = 0
                for process in get_process_tree(root):
                    with contextlib.suppress(psutil.Error):
                        total += get_proportional_memory(process)
                        if process is root:
                            root_peak = max(root_peak, root.memory_info().rss)
                        cpu = sum(
                            process.cpu_times()[:2]
                        )  # attributed to the current name, since Ray renames its processes
                        by_name[process.name()] += cpu - by_id[process.pid]
                        by_id[process.pid] = cpu
                peak = max(peak, total)
        seconds = time.perf_counter() - started
        out.seek(0)
        err.seek(0)
        if root.returncode:
            raise SystemExit(f"{' '.join(arguments)} failed:\n{err.read()}")
        return Measurement(seconds, peak, root_peak, dict(by_name), out.read())


def _ends_within(process: psutil.Popen, seconds: float) -> bool:
    return not psutil.wait_procs([process], seconds)[1]
