"""The data and the encoder that both sides of a comparison get."""

import os
import platform
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import generated, measure
from captionry.data import Dataset, ExampleTable, read_dataset
from captionry.encoders.features import Features, FeatureShape
from captionry.encoders.spec import EncoderSpec, resolve_encoder
from captionry.features.store import SHARD_ROWS, FeatureStore
from captionry.pipeline.plan import TrainingPlan
from captionry.pipeline.text_resources import TextResources
from captionry.recipe import Recipe, load_recipe
from captionry.storage.paths import open_store
from captionry.utils.devices import select_compute_dtype, select_device

Overrides = dict[str, Any]

_GENERATED_PHOTOS = 2000
_SIGLIP_SHAPE = FeatureShape(768, 16, 768)


@dataclass(frozen=True)
class Workload:
    scratch: Path
    real_data: Path | None
    precision: str
    in_process: bool  # without Ray and without a network
    ratings: Path | None = None
    model: Path | None = None  # trained on SigLIP
    real_photos: Path | None = None

    @property
    def store(self) -> Path:
        return self.scratch / "store"

    def describe(self) -> str:
        device = select_device()
        dtype = select_compute_dtype(self.build_recipe().precision, device, for_training=True)
        where = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device} ({platform.machine()})"
        data = self.real_data.name if self.real_data else "generated data"
        return f"{data}; {where}, {os.cpu_count()} cores; ours in {dtype}; PyTorch {torch.__version__}"

    def build_settings(self, overrides: Overrides | None = None) -> Overrides:
        defaults: Overrides = {"precision": self.precision, "encoder.precision": self.precision}
        return defaults | ({"encoder.name": str(self._random_encoder())} if self.in_process else {}) | (overrides or {})

    def build_recipe(self, overrides: Overrides | None = None) -> Recipe:
        return load_recipe(overrides=self.build_settings(overrides))

    def build_options(self, overrides: Overrides | None = None) -> list[str]:
        """Return the settings as command-line options."""
        sets = [f"--set={key}={value}" for key, value in self.build_settings(overrides).items()]
        return ["--store", str(self.store), *sets]

    def resolve_encoder(self, overrides: Overrides | None = None) -> EncoderSpec:
        return resolve_encoder(self.build_recipe(overrides).encoder)

    def prepare_photos(self) -> Path:
        return self.real_data or generated.write_dataset(
            self.scratch / "photos", _GENERATED_PHOTOS, generated.PHOTO_SIZE
        )

    def photo_files(self, count: int) -> list[str]:
        return [example.path for example in self.read_dataset(self.prepare_photos()).examples[:count]]

    def prepare_table(self, overrides: Overrides | None = None) -> Path:
        """Return a data set to train on. Its features are in the store; those of generated data are random."""
        data = self._table_directory()
        store = FeatureStore(open_store(self.store), self.resolve_encoder(overrides))
        missing = store.read_index().select_missing(self.read_dataset(data).examples)
        if missing and self.real_data:
            measure.run_command("extract", data, *self.build_options(overrides))
        elif missing:
            write_random_features(store, missing, _SIGLIP_SHAPE)
        return data

    def build_plan(self, overrides: Overrides | None = None) -> TrainingPlan:
        recipe = self.build_recipe(overrides)
        dataset = self.read_dataset(self.prepare_table(overrides))
        store = open_store(self.store)
        index = FeatureStore(store, self.resolve_encoder(overrides)).read_index()
        return TrainingPlan(recipe, dataset, TextResources.build(recipe, dataset), index, store)

    def clear_store(self, part: str) -> None:
        """Delete one directory of the store, so that its entries are computed again."""
        shutil.rmtree(self.store / part, ignore_errors=True)

    def _table_directory(self) -> Path:
        return self.real_data or generated.write_dataset(self.scratch / "table", generated.FLICKR8K_IMAGES, (32, 32))

    def read_dataset(self, data: Path) -> Dataset:
        return read_dataset(data, self.build_recipe().data, store=open_store(self.store))

    def _random_encoder(self) -> Path:
        directory = self.scratch / "encoder"
        if not (directory / "preprocessor_config.json").exists():
            import transformers

            torch.manual_seed(0)
            transformers.SiglipVisionModel(transformers.SiglipVisionConfig()).save_pretrained(directory)
            transformers.SiglipImageProcessor().save_pretrained(directory)
        return directory


def write_random_features(store: FeatureStore, examples: ExampleTable, shape: FeatureShape) -> None:
    for start in range(0, len(examples), SHARD_ROWS):
        shard = examples[start : start + SHARD_ROWS]
        features = Features.from_flat(torch.randn(len(shard), shape.values).half(), shape)
        store.write([e.fingerprint for e in shard], [e.path for e in shard], features)
