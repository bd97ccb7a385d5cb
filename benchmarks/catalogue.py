"""A catalogue of two million images, with one caption each."""

import itertools
from pathlib import Path

import numpy as np
import torch

from benchmarks import generated, measure
from benchmarks.measure import Table
from benchmarks.scale import write_tiny_encoder
from benchmarks.workload import Workload, write_random_features
from captionry.encoders.encoder import Encoder
from captionry.features.store import FeatureStore
from captionry.storage.paths import open_store

_IMAGES = 2_000_000
_NEW_IMAGES = 1000
_HELD_OUT = 5000
_TINY = {"encoder.grid": 1, "generator.kind": "rnn", "generator.width": 16, "evaluation.meteor": False}
_ONE_PASS = {"mle.epochs": 1, "mle.batch_size": 2048, "validation.every_steps": 250, "gan.epochs": 0}


def measure_catalogue(workload: Workload) -> Table:
    """The store starts with random features for all but the last thousand, which `run` has to find and extract."""
    yield "Command", "Seconds", "Peak memory of the driver", "Of all processes"
    settings = _TINY | _ONE_PASS | {"encoder.name": str(write_tiny_encoder(workload))}
    data = _write(workload.scratch / "catalogue")
    _fill_store(workload, data, settings)
    for label, words in (
        (
            f"`run`, with {_NEW_IMAGES:,} new images",
            ["run", "--out", workload.scratch / "catalogue-run", "--overwrite"],
        ),
        ("`extract`, with none", ["extract"]),
    ):
        measured = measure.run_command(*words, data, *workload.build_options(settings))
        yield label, f"{measured.seconds:.0f}", f"{measured.root_peak_bytes / 1e9:.1f} GB", measured.memory


def _write(directory: Path) -> Path:
    """Write the images, which take about 8 GB of disk blocks, and their caption file."""
    table = directory / "captions.csv"
    random = np.random.default_rng(0)
    if table.exists():
        return directory
    (directory / "images").mkdir(parents=True)
    jpeg = generated.generate_photo(0, (64, 48))
    for number in range(_IMAGES):
        name = f"{number:07}.jpg"
        (directory / "images" / name).write_bytes(generated.make_distinct(jpeg, name))
    captions = (" ".join(f"word{word}" for word in row.tolist()) for row in random.integers(0, 100, (_IMAGES, 8)))
    splits = itertools.chain(["val", "test"] * _HELD_OUT, itertools.repeat("train"))
    with table.open("w") as file:
        file.write("image,caption,split\n")
        file.writelines(map("{:07}.jpg,{},{}\n".format, itertools.count(), captions, splits))
    return directory


def _fill_store(workload: Workload, data: Path, settings: dict[str, object]) -> None:
    spec = workload.resolve_encoder(settings)
    store = FeatureStore(open_store(workload.store), spec)
    examples = store.read_index().select_missing(workload.read_dataset(data).examples[:-_NEW_IMAGES])
    shape = (
        Encoder(spec, torch.device("cpu")).encode([spec.preprocessing.load_pixels(generated.generate_photo(0))]).shape
    )
    write_random_features(store, examples, shape)
