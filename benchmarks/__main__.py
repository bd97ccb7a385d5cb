import argparse
import contextlib
import functools
import importlib.util
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    catalogue,
    coco,
    endurance,
    fine_tuning,
    judgments,
    latency,
    precision,
    ratios,
    reading,
    scale,
    serving,
)
from benchmarks.measure import Table
from benchmarks.workload import Workload

SUITES: dict[str, Callable[[Workload], Table]] = {
    "encoding": ratios.measure_encoding,
    "training": ratios.measure_training,
    "commands": latency.measure_commands,
    "serving": serving.measure_interfaces,
    "batch": serving.measure_batch,
    "overload": endurance.measure_overload,
    "soak": endurance.measure_soak,
    "huge-images": endurance.measure_huge_images,
    "whole": latency.measure_whole_run,
    "all-epochs": functools.partial(ratios.measure_training, recipe=ratios.UNSCORED),
    "workers": scale.measure_workers,
    "growth": scale.measure_growth,
    "catalogue": catalogue.measure_catalogue,
    "reading": reading.measure_reading,
    "precision": precision.measure_precision,
    "fine-tuning": fine_tuning.measure_fine_tuning,
    "coco": coco.score_captions,
    "corrections": coco.fine_tune_on_corrections,
    "judgments": judgments.measure_agreement,
}
_WITHOUT_RAY = ["encoding", "training"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Prints Markdown tables. Run nothing else.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default: the first five")
    parser.add_argument(
        "--data", type=Path, help="Flickr8k, or COCO for its suites; default: generated photos, captions and features"
    )
    parser.add_argument("--ratings", type=Path, help="Flickr8k's ExpertAnnotations.txt, for judgments")
    parser.add_argument("--model", type=Path, help="a run of the default recipe, to serve; default: train a short one")
    parser.add_argument("--photos", type=Path, help="a directory of .jpg files to send; default: generated ones")
    parser.add_argument(
        "--scratch", type=Path, help="a new or earlier scratch directory, which then keeps the features"
    )
    parser.add_argument("--precision", default="auto", choices=["auto", "float32"], help="ours; baselines use float32")
    parser.add_argument(
        "--library", action="store_true", help="in one process, with a random encoder: needs no Ray and no network"
    )
    arguments = parser.parse_args()
    in_process = arguments.library or importlib.util.find_spec("ray") is None
    known = _WITHOUT_RAY if in_process else list(SUITES)
    if unknown := set(arguments.suites) - set(known):
        parser.error(f"cannot run {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    if in_process and arguments.data:
        parser.error("--data needs Ray, and does not go with --library")

    with contextlib.ExitStack() as stack:
        scratch = arguments.scratch or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="captionry-bench-")))
        directory = scratch.resolve() / "captionry-bench"
        workload = Workload(
            directory,
            arguments.data,
            arguments.precision,
            in_process,
            arguments.ratings,
            arguments.model,
            arguments.photos,
        )
        print(workload.describe())
        for name in arguments.suites or known[:5]:
            print()
            for number, row in enumerate(SUITES[name](workload)):
                print(f"| {' | '.join(row)} |" + ("" if number else "\n" + "|---" * len(row) + "|"))
                sys.stdout.flush()


if __name__ == "__main__":
    main()
