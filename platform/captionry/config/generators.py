"""The `generator` section of a recipe, for each kind of generator. This module does not import PyTorch."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from captionry.config.sections import BaseConfig, DropoutRate, PositiveInt


class GeneratorSettings(BaseConfig):
    """The base of every generator's settings. A subclass sets its registry key as the default of `kind`."""

    supports_reranking: ClassVar[bool] = False

    kind: str
    width: PositiveInt

    @property
    def embedding_width(self) -> int:
        """The width of the word embedding, which bounds the width of the `text.glove` vectors."""
        return self.width


class TransformerSettings(GeneratorSettings):
    kind: Literal["transformer"] = "transformer"
    width: PositiveInt = 256
    layers: PositiveInt = 3
    heads: PositiveInt = 4
    dropout: DropoutRate = 0.1
    feature_dropout: DropoutRate = 0.2
    cell_dropout: DropoutRate = 0.0

    @model_validator(mode="after")
    def _validate_width(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"width must be a multiple of 2 * heads = {2 * self.heads}; got {self.width}.")
        return self


class RecurrentSettings(GeneratorSettings):
    """The settings that the RNN and text-guided generators share."""

    cell: Literal["lstm", "gru"] = "lstm"
    width: PositiveInt = 256
    word_width: PositiveInt | None = None
    layers: PositiveInt = 1
    dropout: DropoutRate = 0.3
    image: Literal["merge", "init-inject", "pre-inject", "par-inject"] = "merge"
    join: Literal["add", "concatenate"] = "add"

    @property
    def embedding_width(self) -> int:
        return self.word_width or self.width


class RnnSettings(RecurrentSettings):
    kind: Literal["rnn"] = "rnn"


class TextGuidedSettings(RecurrentSettings):
    supports_reranking: ClassVar[bool] = True

    kind: Literal["text-guided"] = "text-guided"
    image: Literal["merge", "init-inject", "pre-inject", "par-inject"] = "pre-inject"
    with_pooled: bool = True
    attributes: PositiveInt = 256
    neighbours: Annotated[int, Field(ge=1, le=500)] = 60
    consensus: PositiveInt = 125
    guidance_captions: Annotated[int, Field(ge=1, le=100)] = 10
    sentence_encoder: Annotated[str, Field(min_length=1)] = "sentence-transformers/all-MiniLM-L6-v2"
    sentence_width: PositiveInt = 256
    entropy_weight: Annotated[float, Field(ge=0)] = 0.002


# `captionry.models.register_generator` adds to this table. The built-in kinds are listed here so that their recipes
# parse without importing `captionry.models`, and with it PyTorch.
GENERATOR_SETTINGS: dict[str, type[GeneratorSettings]] = {
    "transformer": TransformerSettings,
    "rnn": RnnSettings,
    "text-guided": TextGuidedSettings,
}
