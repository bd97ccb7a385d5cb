"""A trained model as a directory that needs no data set and holds no pickle. docs/formats.md describes it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import yaml

from captionry.bundle.manifest import (
    CONFIDENCE_FILE,
    RECIPE_FILE,
    TRAINING_IMAGES_FILE,
    VOCABULARY_FILE,
    BundleManifest,
    read_bundle,
    report_damage,
)
from captionry.data.training_images import TrainingImages
from captionry.encoders.features import FeatureShape
from captionry.encoders.spec import EncoderSpec
from captionry.models import Generator, build_generator
from captionry.models.confidence import ConfidenceModel
from captionry.recipe import Recipe
from captionry.storage.bundle_paths import MANIFEST, list_weights_files
from captionry.storage.cache_keys import get_key_fields
from captionry.storage.paths import Location, PathLike
from captionry.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Bundle:
    """A model with its weights in memory. `BundleManifest` reads the metadata alone."""

    generator: Generator
    vocabulary: Vocabulary
    recipe: Recipe
    encoder: EncoderSpec
    shape: FeatureShape
    scores: dict[str, Any]  # by split
    other_members: Sequence[Generator] = ()  # the ensemble members after `generator`
    checksum: str = ""  # as in `BundleManifest`; empty unless the bundle was loaded
    training_images: TrainingImages = field(default_factory=TrainingImages.create_unknown)
    confidence: ConfidenceModel | None = None
    confidence_checksum: str | None = None  # as in `BundleManifest`; None unless the bundle was loaded

    @property
    def generators(self) -> list[Generator]:
        return [self.generator, *self.other_members]

    def save(self, directory: Location) -> None:
        """Write the files of the bundle to `directory`. The manifest is written last."""
        for name, generator in zip(list_weights_files(self.recipe.members), self.generators, strict=True):
            (directory / name).write_bytes(safetensors.torch.save(generator.state_dict()))
        (directory / VOCABULARY_FILE).write_json(self.vocabulary.words)
        # The checksum hashes this text, so settings at their neutral value are omitted from it too.
        (directory / RECIPE_FILE).write_bytes(yaml.safe_dump(get_key_fields(self.recipe), sort_keys=False).encode())
        (directory / TRAINING_IMAGES_FILE).write_bytes(self.training_images.to_bytes())
        if self.confidence:
            (directory / CONFIDENCE_FILE).write_bytes(safetensors.torch.save(self.confidence.state_dict()))
        (directory / MANIFEST).write_json(
            {
                "format_version": self.generator.bundle_format_version,
                "encoder": self.encoder.model_dump(),
                "features": self.shape._asdict(),
                "scores": self.scores,
                "has_confidence": self.confidence is not None,
                "training_images": {
                    "count": len(self.training_images.hashes),
                    "is_complete": self.training_images.is_complete,
                },
            }
        )

    @classmethod
    def load(cls, model: PathLike, encoder: PathLike | None = None) -> "Bundle":
        """Load the bundle or run `model`. The directory `encoder` replaces the hub as the encoder's source."""
        return read_bundle(model, lambda directory: cls._load_directory(directory, encoder))

    @classmethod
    def _load_directory(cls, directory: Location, encoder: PathLike | None) -> "Bundle":
        # Each tensor file is read once, so the checksums describe exactly the bytes that are deserialized.
        read_file = functools.cache(lambda name: (directory / name).read_bytes())
        manifest = BundleManifest.read_directory(directory, encoder, read_file)
        vocabulary_size = len(manifest.vocabulary)
        generators = []
        confidence = None
        with report_damage(directory):
            for name in list_weights_files(manifest.recipe.members):
                generator = build_generator(manifest.recipe.generator, manifest.shape, vocabulary_size)
                generator.load_state_dict(safetensors.torch.load(read_file(name)))
                generators.append(generator.eval())
            if manifest.has_confidence:
                confidence = ConfidenceModel(vocabulary_size, manifest.shape.pooled)
                confidence.load_state_dict(safetensors.torch.load(read_file(CONFIDENCE_FILE)))
        return cls(
            generator=generators[0],
            vocabulary=manifest.vocabulary,
            recipe=manifest.recipe,
            encoder=manifest.encoder,
            shape=manifest.shape,
            scores=manifest.scores,
            other_members=generators[1:],
            checksum=manifest.checksum,
            training_images=manifest.training_images,
            confidence=confidence,
            confidence_checksum=manifest.confidence_checksum,
        )
