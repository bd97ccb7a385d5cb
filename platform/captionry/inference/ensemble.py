"""One or more loaded bundles, combined into a single captioning model."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from captionry.bundle import Bundle
from captionry.bundle.manifest import BundleManifest
from captionry.config.sections import CaptionOptions
from captionry.encoders.features import Features
from captionry.encoders.spec import EncoderSpec
from captionry.models.base import Decoder
from captionry.models.ensemble import EnsembleDecoder
from captionry.storage.cache_keys import compute_cache_key
from captionry.storage.paths import PathLike
from captionry.utils.errors import CaptionryError

Paths = PathLike | Sequence[PathLike]
BundleMetadata = Bundle | BundleManifest  # both have the recipe, the encoder and the checksums

_VERSION_LENGTH = 12


class Ensemble:
    """The bundles may differ in architecture, vocabulary and encoder.

    Each distinct encoder runs once per image. The recipe of the first bundle sets the default decoding options.
    """

    def __init__(self, bundles: list[Bundle]) -> None:
        self.bundles = bundles
        self.recipe = bundles[0].recipe
        self.encoders = list_distinct_encoders(bundles)
        self._shapes_by_encoder = {bundle.encoder.key: bundle.shape for bundle in bundles}
        self.decoder: Decoder = bundles[0].generator
        self.vocabulary = bundles[0].vocabulary
        # A confidence model is calibrated on the captions of one bundle, so it is invalid for several.
        self.confidence = bundles[0].confidence if len(bundles) == 1 else None
        members = [(generator, bundle.vocabulary) for bundle in bundles for generator in bundle.generators]
        if len(members) > 1:
            ensemble_decoder = EnsembleDecoder(members, self._split_features)
            self.decoder = ensemble_decoder.eval()
            self.vocabulary = ensemble_decoder.vocabulary

    @classmethod
    def load(cls, models: Paths, encoders: Paths | None = None) -> "Ensemble":
        """Load bundles or runs. `encoders` replace the hub: one directory for all models, or one for each."""
        return cls([Bundle.load(model, encoder) for model, encoder in pair_models_with_encoders(models, encoders)])

    @property
    def version(self) -> str:
        return compute_model_version(self.bundles)

    def resolve_options(self, overrides: dict[str, Any] | None) -> CaptionOptions:
        """Return the default decoding options with `overrides` applied, and check that the model supports them."""
        options = apply_decoding_overrides(build_default_options(self.bundles), overrides)
        if options.rerank:
            rerankers = [bundle for bundle in self.bundles if bundle.recipe.generator.supports_reranking]
            (rerankers or self.bundles)[0].generator.require_reranking()  # the first reranker scores the candidates
        return options

    def join_features(self, features: Sequence[Features]) -> Features:
        """Combine the features from each of `encoders` into the input of `decoder`.

        The features of several encoders are flattened into `pooled`, [images, total values], with an empty `grid`.
        """
        if len(features) == 1:
            return features[0]
        flat = torch.cat([encoder_features.to_flat() for encoder_features in features], dim=1)
        return Features(flat, flat.new_empty(len(flat), 0, 0))

    def _split_features(self, features: Features) -> list[Features]:
        """Invert `join_features`, and return the input of each generator."""
        member_bundles = [bundle for bundle in self.bundles for _ in bundle.generators]
        if len(self.encoders) == 1:
            return [features] * len(member_bundles)
        parts = features.pooled.split([shape.values for shape in self._shapes_by_encoder.values()], dim=1)
        parts_by_encoder = dict(zip(self._shapes_by_encoder, parts, strict=True))
        return [Features.from_flat(parts_by_encoder[bundle.encoder.key], bundle.shape) for bundle in member_bundles]


def compute_model_version(bundles: Sequence[BundleMetadata]) -> str:
    """Return a short hash that changes with the weights, vocabulary, recipe or encoder of any bundle."""
    return compute_cache_key([bundle.checksum for bundle in bundles])[:_VERSION_LENGTH]


def list_distinct_encoders(bundles: Sequence[BundleMetadata]) -> list[EncoderSpec]:
    return list({bundle.encoder.key: bundle.encoder for bundle in bundles}.values())


def build_default_options(bundles: Sequence[BundleMetadata]) -> CaptionOptions:
    """Return the decoding settings of the first bundle, with the largest `max_length` of any bundle."""
    max_length = max(bundle.recipe.text.max_length for bundle in bundles)
    return CaptionOptions(**bundles[0].recipe.decoding.model_dump(), max_length=max_length)


def apply_decoding_overrides(defaults: CaptionOptions, overrides: dict[str, Any] | None) -> CaptionOptions:
    """Return `defaults` with `overrides` applied. `max_length` is clamped to its default."""
    options = defaults.with_overrides(overrides or {})
    return options.model_copy(update={"max_length": min(options.max_length, defaults.max_length)})


def pair_models_with_encoders(models: Paths, encoders: Paths | None = None) -> list[tuple[PathLike, PathLike | None]]:
    """Return each model with its encoder directory, or with None to use the encoder that the bundle names."""
    model_paths = to_path_list(models)
    if not model_paths:
        raise CaptionryError("An ensemble requires at least one model; got none.")
    return list(zip(model_paths, expand_encoder_directories(encoders, len(model_paths)), strict=True))


def expand_encoder_directories(encoders: Paths | None, bundle_count: int) -> list[PathLike | None]:
    """Return one encoder directory, or None, for each bundle."""
    directories: list[PathLike | None] = list(to_path_list(encoders)) or [None]
    if len(directories) == 1:
        return directories * bundle_count
    if len(directories) != bundle_count:
        raise CaptionryError(
            f"--encoder takes one directory for all {bundle_count} models or one for each, not {len(directories)}."
        )
    return directories


def to_path_list(paths: Paths | None) -> list[PathLike]:
    """Normalize one path, a sequence of paths or None to a list."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths or [])
