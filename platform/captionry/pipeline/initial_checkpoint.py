"""The trained model that a run starts from if its recipe sets `init`."""

from dataclasses import dataclass, replace

import torch

from captionry.bundle import Bundle
from captionry.bundle.manifest import BundleManifest, copy_bundle
from captionry.encoders.spec import EncoderSpec
from captionry.models import Generator
from captionry.pipeline.phase_builder import create_phase_builders
from captionry.recipe import Recipe
from captionry.storage.bundle_paths import resolve_model_name
from captionry.storage.paths import Location
from captionry.text.subwords import Subwords
from captionry.text.vocabulary import Vocabulary
from captionry.utils.errors import CaptionryError


@dataclass(frozen=True)
class InitialCheckpoint:
    """A reference to a bundle. It is pickled to the workers, and they load the weights."""

    path: str  # independent of the working directory
    bundle: BundleManifest  # the metadata and the checksum
    tokens: list[str]  # the bundle's vocabulary in its order, converted to the recipe's kind of vocabulary

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> "InitialCheckpoint | None":
        """Read the manifest of `recipe.init`, if it is set, and check that the recipe is compatible with it."""
        if recipe.init is None:
            return None
        manifest = BundleManifest.read(recipe.init)
        _validate_compatibility(recipe, manifest)
        tokens = manifest.vocabulary.words
        if recipe.text.vocabulary == "subwords" and not isinstance(manifest.vocabulary, Subwords):
            tokens = [Subwords.convert_word_to_piece(word) for word in tokens]
        return cls(resolve_model_name(recipe.init), manifest, tokens)

    def validate_encoder(self, encoder: EncoderSpec) -> None:
        if encoder.checksum != self.bundle.encoder.checksum:
            raise CaptionryError(
                f"init={self.path} was trained on the encoder {self.bundle.encoder.name}, and {encoder.name} has "
                "other weights. Leave encoder.name unset, or remove --init."
            )

    def copy_to(self, directory: Location) -> "InitialCheckpoint":
        """Copy the bundle to `directory`, and return a reference to the copy."""
        return replace(self, path=copy_bundle(self.path, self.bundle.recipe.members, directory))

    def load_generator(self) -> Generator:
        """Load the bundle's first generator, and verify that the bundle is the one in the plan's cache keys."""
        try:
            bundle = Bundle.load(self.path)
        except CaptionryError as error:
            raise CaptionryError(f"The init model cannot be loaded. {error}") from error
        if bundle.checksum != self.bundle.checksum:
            raise CaptionryError(
                f"The init model changed after the run was planned: expected checksum {self.bundle.checksum}; "
                f"got {bundle.checksum}. Repeat the command to start from the current model."
            )
        return bundle.generator

    @torch.no_grad()
    def load_weights_into(self, generator: Generator, vocabulary: Vocabulary) -> None:
        """Copy the bundle's weights into `generator`, whose `vocabulary` begins with `tokens`.

        A new token that differs from an old token only in case gets that token's row. Every other new token gets the
        mean of the old rows, added to its random initialization.
        """
        old_ids = Vocabulary(self.tokens).get_ids_by_token()
        source_ids = {
            token_id: old_ids[token.lower()]
            for token, token_id in vocabulary.get_ids_by_token().items()
            if token not in old_ids and token.lower() in old_ids
        }
        state = generator.state_dict()
        for name, source in self.load_generator().state_dict().items():
            target = state[name]
            if target.shape == source.shape:
                target.copy_(source)
                continue
            # Only tensors with one row for each token differ in shape.
            target[: len(source)] = source
            target[len(source) :] += source.mean(0)
            target[list(source_ids)] = source[list(source_ids.values())]


def _validate_compatibility(recipe: Recipe, manifest: BundleManifest) -> None:
    for builder in create_phase_builders(manifest.recipe).values():
        if builder.init_unsupported_reason:
            raise CaptionryError(
                f"init={recipe.init} cannot be fine-tuned: {builder.init_unsupported_reason}. Use another model."
            )
    fixed_keys = ["encoder.grid"]
    fixed_keys += [f"generator.{key}" for key in manifest.recipe.generator.model_dump() if "dropout" not in key]
    if isinstance(manifest.vocabulary, Subwords):  # words can be converted to subwords, but not the reverse
        fixed_keys.append("text.vocabulary")
    for key in fixed_keys:
        requested = recipe.get_value(key)
        expected = manifest.recipe.get_value(key)
        if requested != expected:
            raise CaptionryError(
                f"The recipe sets {key} to {requested}, but {recipe.init} has {expected}. "
                f"Leave {key} unset, or remove --init."
            )
