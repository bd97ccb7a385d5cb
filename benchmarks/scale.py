"""More workers, and more data."""

import statistics
from pathlib import Path

import timm

from benchmarks import generated, measure
from benchmarks.measure import Table
from benchmarks.ratios import SHORT, compute_phase_rate, train
from benchmarks.workload import Workload
from captionry.pipeline.plan import get_enabled_phases

_ONE_EPOCH = SHORT | {"mle.epochs": 1, "gan.epochs": 1}


def measure_workers(workload: Workload) -> Table:
    yield "Images a second", "One worker on one core", "Two on two", "Ratio"
    settings = SHORT
    rates = []
    epochs = {phase: values.epochs for phase, values in get_enabled_phases(workload.build_recipe()).items()}
    for count in (1, 2):
        workload.clear_store("stages")
        train(workload, "mle", settings | {"workers": count}, cores=count)
        rates.append({phase: compute_phase_rate(workload, phase, settings) for phase in epochs})
    for values in rates:
        values["All, weighted by the default epochs"] = statistics.harmonic_mean([*values.values()], [*epochs.values()])
    for phase, one in rates[0].items():
        yield phase, f"{one:.0f}", f"{rates[1][phase]:.0f}", f"{rates[1][phase] / one:.2f}x"


def write_tiny_encoder(workload: Workload) -> Path:
    directory = workload.scratch / "tiny-encoder"
    if not directory.exists():
        directory.mkdir(parents=True)
        timm.models._hub.save_for_hf(timm.create_model("test_vit"), str(directory), safe_serialization=True)
    return directory


def measure_growth(workload: Workload) -> Table:
    """The models are tiny, so that the handling of the data is what shows. The features are of the usual size."""
    yield "Command", "Images", "Seconds", "Peak memory"
    tiny = {
        "encoder.name": write_tiny_encoder(workload),
        "encoder.grid": 14,
        "generator.width": 32,
        "generator.layers": 1,
    }
    tiny |= {"discriminator.width": 32}
    for images in (generated.FLICKR8K_IMAGES, 10 * generated.FLICKR8K_IMAGES):
        data = generated.write_dataset(workload.scratch / f"growth-{images}", images, (64, 48))
        for name, extra in (("extract", []), ("run", ["--out", workload.scratch / "growth-run", "--overwrite"])):
            measured = measure.run_command(name, data, *extra, *workload.build_options(_ONE_EPOCH | tiny))
            yield f"`{name}`", f"{images:,}", f"{measured.seconds:.0f}", measured.memory
