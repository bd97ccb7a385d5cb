"""The vocabulary and the pretrained inputs of a run. They are resolved and validated before feature extraction."""

from dataclasses import dataclass
from typing import Any

from captionry.data import Dataset
from captionry.pipeline.initial_checkpoint import InitialCheckpoint
from captionry.pipeline.phase_builder import create_phase_builders
from captionry.recipe import Recipe
from captionry.text.glove import DOWNLOAD_HINT
from captionry.text.lexicon import Lexicon
from captionry.utils.errors import CaptionryError


@dataclass(frozen=True)
class TextResources:
    lexicon: Lexicon
    initial_checkpoint: InitialCheckpoint | None
    phase_resources: dict[str, Any]  # the result of `PhaseBuilder.resolve_resources`, by phase name

    @property
    def initial_weights_checksum(self) -> str | None:
        """The checksum of the pretrained weights that initialize the generator, or None if there are none."""
        if self.initial_checkpoint:
            return self.initial_checkpoint.bundle.checksum
        if self.lexicon.glove:
            return self.lexicon.glove.checksum
        return None

    @classmethod
    def build(cls, recipe: Recipe, dataset: Dataset) -> "TextResources":
        if recipe.text.require_glove and not recipe.text.glove:
            raise CaptionryError(f"text.require_glove is true, but text.glove is unset. {DOWNLOAD_HINT}")
        initial_checkpoint = InitialCheckpoint.from_recipe(recipe)
        initial_tokens = initial_checkpoint.tokens if initial_checkpoint else []
        lexicon = Lexicon.build(dataset.iterate_training_captions(), recipe.text, initial_tokens)
        if lexicon.glove:
            _validate_glove_width(recipe, lexicon.glove.values.shape[1])
        builders = create_phase_builders(recipe)
        phase_resources = {name: builder.resolve_resources() for name, builder in builders.items()}
        return cls(lexicon, initial_checkpoint, phase_resources)


def _validate_glove_width(recipe: Recipe, glove_width: int) -> None:
    embedding_width = recipe.generator.embedding_width
    if glove_width > embedding_width:
        key = "word_width" if "word_width" in type(recipe.generator).model_fields else "width"
        raise CaptionryError(
            f"text.glove={recipe.text.glove} has {glove_width} numbers a word, but the embedding width is "
            f"{embedding_width}. Raise generator.{key} to at least {glove_width}, or use vectors with fewer dimensions."
        )
