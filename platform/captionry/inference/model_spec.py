"""A model as paths and checksums: what a driver plans with, and what it sends to workers instead of weights."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import safetensors.numpy

from captionry.bundle import Bundle
from captionry.bundle.manifest import CONFIDENCE_FILE, BundleManifest, copy_bundle, read_bundle, report_damage
from captionry.config.sections import RERANK_UNSUPPORTED, CaptionOptions
from captionry.encoders.spec import EncoderSpec
from captionry.inference.ensemble import (
    BundleMetadata,
    Ensemble,
    Paths,
    apply_decoding_overrides,
    build_default_options,
    compute_model_version,
    list_distinct_encoders,
    pair_models_with_encoders,
)
from captionry.storage.bundle_paths import resolve_model_name
from captionry.storage.leases import lease_entries
from captionry.storage.paths import Location
from captionry.storage.scratch import create_scratch_directory
from captionry.utils.errors import CaptionryError


def read_manifests(models: Paths, encoders: Paths | None = None) -> list[BundleManifest]:
    """Read the manifest of each model. The arguments are those of `Ensemble.load`."""
    return [BundleManifest.read(model, encoder) for model, encoder in pair_models_with_encoders(models, encoders)]


@dataclass(frozen=True)
class BundleSpec:
    """The location and the expected content of one bundle."""

    name: str  # an absolute path, a URI, or "starter", which each node resolves to its installed copy
    path: str  # where to load from: `name`, or a staged copy
    encoder_directory: str | None  # None for an encoder from the hub
    member_count: int
    checksum: str
    confidence_checksum: str | None

    def load(self) -> Bundle:
        """Load the bundle. Raise `CaptionryError` if its checksums are not the expected ones."""
        bundle = Bundle.load(self.path, self.encoder_directory)
        for label, expected, actual in (
            ("checksum", self.checksum, bundle.checksum),
            ("confidence checksum", self.confidence_checksum, bundle.confidence_checksum),
        ):
            if actual != expected:
                raise CaptionryError(
                    f"The model {self.name} changed after the command started: expected {label} {expected}; "
                    f"got {actual}. Repeat the command."
                )
        return bundle

    def copy_to(self, target_directory: Location) -> "BundleSpec":
        """Copy the files of the bundle to `target_directory`, and return a spec that loads the copy."""
        return replace(self, path=copy_bundle(self.path, self.member_count, target_directory))


@dataclass(frozen=True)
class ModelSpec:
    """A picklable description of an `Ensemble` that holds no tensors."""

    bundles: tuple[BundleSpec, ...]
    encoders: tuple[EncoderSpec, ...]  # distinct, in the order of `Ensemble.encoders`
    version: str  # equal to `Ensemble.version`
    default_options: CaptionOptions
    supports_reranking: bool

    @classmethod
    def read(cls, models: Paths, encoders: Paths | None = None) -> "ModelSpec":
        """Describe the model that `Ensemble.load(models, encoders)` would return, without loading it."""
        return cls.from_metadata(models, read_manifests(models, encoders))

    @classmethod
    def from_metadata(cls, models: Paths, metadata: Sequence[BundleMetadata]) -> "ModelSpec":
        """Describe `models`, from the manifest or the loaded bundle of each."""
        bundles = []
        for (model, _), bundle in zip(pair_models_with_encoders(models), metadata, strict=True):
            name = resolve_model_name(model)
            bundles.append(
                BundleSpec(
                    name=name,
                    path=name,
                    encoder_directory=bundle.encoder.name if bundle.encoder.revision is None else None,
                    member_count=bundle.recipe.members,
                    checksum=bundle.checksum,
                    confidence_checksum=bundle.confidence_checksum,
                )
            )
        return cls(
            bundles=tuple(bundles),
            encoders=tuple(list_distinct_encoders(metadata)),
            version=compute_model_version(metadata),
            default_options=build_default_options(metadata),
            supports_reranking=any(bundle.recipe.generator.supports_reranking for bundle in metadata),
        )

    @property
    def has_confidence(self) -> bool:
        """Whether `Ensemble.confidence` is set."""
        return len(self.bundles) == 1 and self.bundles[0].confidence_checksum is not None

    def resolve_options(self, overrides: dict[str, Any] | None) -> CaptionOptions:
        """Return the decoding options. Only the loaded model can check that it has the captions to rerank with."""
        options = apply_decoding_overrides(self.default_options, overrides)
        if options.rerank and not self.supports_reranking:
            raise CaptionryError(RERANK_UNSUPPORTED)
        return options

    def read_confidence_coefficients(self) -> list[float] | None:
        """Return the coefficients of the linear confidence model, which are part of the cache key of scores."""

        def read_coefficients(directory: Location) -> list[float]:
            with report_damage(directory):
                return safetensors.numpy.load((directory / CONFIDENCE_FILE).read_bytes())["weight"].tolist()

        return read_bundle(self.bundles[0].path, read_coefficients) if self.has_confidence else None

    def load(self) -> Ensemble:
        """Load the model in this process. Raise `CaptionryError` if a bundle has changed."""
        return Ensemble([bundle.load() for bundle in self.bundles])

    @contextlib.contextmanager
    def stage_in_store(self, store: Location) -> Iterator["ModelSpec"]:
        """Yield a spec that every node with access to `store` can load.

        The bundles are copied to a scratch directory, which is leased against pruning and deleted when the block ends.
        """
        with lease_entries(store, "scratch/*"), create_scratch_directory(store) as directory:
            bundles = [bundle.copy_to(directory / f"bundle-{index}") for index, bundle in enumerate(self.bundles)]
            yield replace(self, bundles=tuple(bundles))
