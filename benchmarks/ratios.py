"""Ours against the baselines, in turn."""

from collections.abc import Sequence

from benchmarks import baselines, library, measure
from benchmarks.measure import Measurement, Table
from benchmarks.workload import Overrides, Workload
from captionry.utils.devices import select_device

UNSCORED: Overrides = {"evaluation.test": False, "evaluation.meteor": False}
# The default recipe with fewer epochs. That is against us: SCST gets faster as its samples grow alike.
SHORT: Overrides = UNSCORED | {"mle.epochs": 3, "discriminator.epochs": 1, "gan.epochs": 2}
_HEADING = ("Work", "Ours, a second", "Baseline, a second", "Ratio", "Our peak memory", "Baseline's")


def measure_encoding(workload: Workload) -> Table:
    yield _HEADING
    variants: dict[str, Overrides] = {"": {}}
    if select_device().type == "cpu":
        variants[", int8"] = {"encoder.precision": "int8"}
    for name, overrides in variants.items():
        baseline = measure.run_function(baselines.encode, workload)
        ours = measure.run_function(
            library.encode, workload, overrides, 20
        )  # also leaves the export, which is made only once
        yield _format_row(f"JPEG files to features, in Python{name}", ours.results["rate"], ours, baseline)
        if not workload.in_process:
            workload.clear_store(f"features/{workload.resolve_encoder(overrides).key}")
            ours = measure.run_command("extract", workload.prepare_photos(), *workload.build_options(overrides))
            images = len(workload.photo_files(10**9))
            yield _format_row(
                f"`extract` of {images:,} images, start to exit{name}", images / ours.seconds, ours, baseline
            )


def measure_training(workload: Workload, recipe: Overrides = SHORT) -> Table:
    yield _HEADING
    workload.prepare_table()
    workload.clear_store("stages")
    baseline = measure.run_function(baselines.measure_mle, workload)
    yield _format_row("MLE", *train(workload, "mle", recipe | {"gan.epochs": 0}), baseline)
    baseline = measure.run_function(baselines.measure_scst, workload)
    yield _format_row("SCST, 5 samples, lambda 0", *train(workload, "gan", recipe | {"gan.lambda": 0}), baseline)
    baseline = measure.run_function(baselines.measure_scst, workload)
    yield _format_row("GAN/SCST with D's steps", *train(workload, "gan", recipe), baseline)
    ours = measure.run_function(library.measure_beam_search, workload, recipe)
    baseline = measure.run_function(baselines.measure_beam_search, workload, ours.results["lengths"])
    yield _format_row("Beam search of 3", ours.results["rate"], ours, baseline)
    baseline = measure.run_function(baselines.measure_reward, workload)
    ours = measure.run_function(library.measure_reward, workload)
    yield _format_row("CIDEr-D reward, in captions", ours.results["rate"], ours, baseline)


def train(workload: Workload, phase: str, overrides: Overrides, cores: int | None = None) -> tuple[float, Measurement]:
    """Images a second in one phase, its validation and checkpoints included."""
    if workload.in_process:
        measured = measure.run_function(library.train, workload, overrides)
    else:
        data = workload.prepare_table(overrides)
        out = ["--out", workload.scratch / "run", "--overwrite"]
        measured = measure.run_command("run", data, *out, *workload.build_options(overrides), cores=cores)
    return compute_phase_rate(workload, phase, overrides), measured


def compute_phase_rate(workload: Workload, phase: str, overrides: Overrides) -> float:
    plan = workload.build_plan(overrides)
    result = plan.phases[phase].read_result()
    return len(result["history"]) * len(plan.splits["train"]) / result["seconds"]


def _format_row(work: str, rate: float, ours: Measurement, baseline: Measurement) -> Sequence[str]:
    baseline_rate = baseline.results["rate"]
    rates = (f"{value:,.{int(value < 100)}f}" for value in (rate, baseline_rate))
    return work, *rates, f"{rate / baseline_rate:.1f}x", ours.memory, baseline.memory
