"""How long users wait for whole commands."""

import json
import shutil
import statistics
import time
from typing import Any

from benchmarks import generated, measure
from benchmarks.measure import Table
from benchmarks.ratios import SHORT, train
from benchmarks.workload import Workload
from captionry.utils.events import Event, LogEvent, ProgressEvent

_PHOTOS = 200
_WORKERS = ("ray::RayTrainWorker", "ray::MapWorker")


def measure_commands(workload: Workload) -> Table:
    """The median of three new processes, after one that is not timed."""
    yield "Command", "Seconds", "Peak memory"
    train(workload, "mle", SHORT | {"gan.epochs": 0})
    data = workload.prepare_table()
    model = ["--model", workload.scratch / "run"]
    results = workload.scratch / "results.json"
    photos = [workload.scratch / f"photo-{seed}.jpg" for seed in range(_PHOTOS)]
    for seed, file in enumerate(photos):
        file.write_bytes(generated.generate_photo(seed))
    large = workload.scratch / "large.jpg"
    large.write_bytes(generated.generate_photo(0, generated.PHONE_PHOTO_SIZE))
    scoring = ["--split", "val", "--no-meteor"]
    store = ["--store", workload.store]
    calls: dict[str, list[object]] = {
        "`--help`": ["--help"],
        "`inspect`": ["inspect", data],
        "`caption`, one 12-megapixel photo": ["caption", large, *model],
        f"`caption`, {_PHOTOS} photos of 500 x 375": ["caption", *photos, *model],
        "`evaluate`, 1,000 stored images": [
            "evaluate",
            data,
            *model,
            *scoring,
            *store,
            "--output",
            results,
            "--overwrite",
        ],
        "`score`, 1,000 captions": ["score", results, data, *scoring],
        "`extract`, nothing new": ["extract", data, *workload.build_options()],
    }
    for name, arguments in calls.items():
        runs = [measure.run_command(*arguments) for _ in range(4)][1:]
        largest = max(runs, key=lambda run: run.peak_bytes)
        yield (
            name,
            f"{statistics.median(run.seconds for run in runs):.2f}",
            largest.memory if largest.peak_bytes else "",
        )


def measure_whole_run(workload: Workload) -> Table:
    """The default recipe from raw images and an empty store.

    Ray's share is the time in which it starts or stops and nothing is computed, plus the CPU time that its own
    processes take from the workers. Their start-up falls into both, so the share is an upper bound.
    """
    yield "Whole run", "Figure"
    data = workload.prepare_photos()
    workload.clear_store("")
    shutil.rmtree(workload.scratch / "run", ignore_errors=True)
    measured = measure.run_function(_timed_run, workload)
    results = measured.results
    report = json.loads((workload.scratch / "run" / "report.json").read_text())
    yield f"{data.name}, raw images to bundle", _format_minutes(measured.seconds)
    yield "Extraction", _format_minutes(results["extraction"])
    for phase, result in report["phases"].items():
        yield f"{phase}, {len(result['history'])} epochs", _format_minutes(result["seconds"])
    yield "Peak memory", measured.memory
    yield "Test CIDEr x100", f"{100 * report['scores']['test']['CIDEr']:.1f}"

    cpu = measured.cpu_seconds
    rays = [
        seconds for name, seconds in cpu.items() if name.startswith(("ray", "gcs")) and not name.startswith(_WORKERS)
    ]
    background = sum(rays) / sum(cpu.values())
    extracting = results["before_extraction"] / (results["before_extraction"] + results["extraction"])
    running = sum(results[gap] for gap in ("before_extraction", "before_training", "after_training")) / measured.seconds
    yield "Ray's share of extraction; of the run", f"{extracting + background:.1%}; {running + background:.1%}"


def _timed_run(workload: Workload) -> dict[str, Any]:
    from captionry_jobs.run import run

    events: list[tuple[float, Event]] = []
    run(
        workload.prepare_photos(),
        workload.scratch / "run",
        recipe=workload.build_recipe(),
        store=workload.store,
        progress=lambda event: events.append((time.monotonic(), event)),
    )
    notes = {event.text: when for when, event in events if isinstance(event, LogEvent)}
    advances = [(when, event.task) for when, event in events if isinstance(event, ProgressEvent)]
    extracting = [when for when, task in advances if task.startswith("Extracting")]
    training = [when for when, _ in advances if when > extracting[-1]]
    return {
        "before_extraction": extracting[0] - notes["Starting Ray"],
        "extraction": extracting[-1] - extracting[0],
        "before_training": training[0] - extracting[-1],
        "after_training": notes["Scoring"] - training[-1],
    }


def _format_minutes(seconds: float) -> str:
    return "{} min {} s".format(*divmod(round(seconds), 60))
