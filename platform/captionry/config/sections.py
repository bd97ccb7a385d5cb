"""The sections of a recipe. The `generator` section is in `captionry.config.generators`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from captionry.config.rewards import REWARD_TERMS
from captionry.storage.cache_keys import Neutral
from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import suggest_closest_name

MAX_CAPTION_LENGTH = 512
RERANK_UNSUPPORTED = "Reranking needs a text-guided generator. Set decoding.rerank to false."

# The MLE defaults that differ by optimizer, so that `mle.optimizer` can be changed without other settings.
OPTIMIZER_DEFAULTS: dict[str, dict[str, float]] = {
    "rmsprop": {"learning_rate": 1e-3},
    "sgd": {"learning_rate": 0.5, "weight_decay": 3e-4},
}

PositiveInt = Annotated[int, Field(ge=1)]
PositiveFloat = Annotated[float, Field(gt=0)]
DropoutRate = Annotated[float, Field(ge=0, le=0.95)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Precision = Literal["auto", "float32", "bfloat16"]
EncoderPrecision = Literal[Precision, "int8"]
Layout = Literal["coco", "karpathy", "flickr", "csv", "jsonl", "parquet", "webdataset", "sidecars"]
Optimizer = Literal["adam", "nadam", "rmsprop", "sgd"]


class BaseConfig(BaseModel):
    """An immutable group of settings that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, serialize_by_alias=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        valid_keys = {field.alias or name for name, field in cls.model_fields.items()}
        for key in values:
            if key not in valid_keys:
                raise ValueError(f"unknown key '{key}'. {suggest_closest_name(str(key), valid_keys)}")
        return values

    @classmethod
    def parse(cls, values: Any, source: str) -> Self:
        """Validate `values`. A `CaptionryError` names `source` and the dotted key of each invalid value."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            messages = [_format_validation_error(details) for details in error.errors()]
            raise CaptionryError(f"{source}: {' '.join(messages)}") from None


def _format_validation_error(details: ErrorDetails) -> str:
    if details["type"] == "value_error":  # raised by a validator, whose message is complete
        reason = str(details["ctx"]["error"])
    else:
        reason = f"{details['msg']}, not {details['input']!r}."
    key = ".".join(str(part) for part in details["loc"])
    return f"{key}: {reason}" if key else reason


class DataSettings(BaseConfig):
    format: Layout | None = None
    image_column: str | None = None
    caption_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    seed: Seed = 0
    holdout_share: Annotated[float, Field(ge=0, lt=0.5)] = 0.1
    holdout_max: PositiveInt = 5000
    max_unusable_share: Annotated[float, Field(ge=0, le=1)] = 0.05


class EncoderSettings(BaseConfig):
    name: Annotated[str, Field(min_length=1)] = "google/siglip-base-patch16-224"
    revision: str | None = None
    grid: Annotated[int, Field(ge=1, le=32)] = 4
    precision: EncoderPrecision = "auto"
    resize: Annotated[int, Field(ge=1, le=4096)] | None = None
    views: Annotated[int, Field(ge=1, le=100)] = 1


class TextSettings(BaseConfig):
    vocabulary: Literal["words", "subwords"] = "words"
    min_count: PositiveInt | None = None
    max_words: PositiveInt = 20_000
    max_length: Annotated[int, Field(ge=2, le=MAX_CAPTION_LENGTH)] = 40
    glove: Annotated[str, Field(min_length=1)] | None = None
    freeze_glove: bool = False
    require_glove: bool = False

    @model_validator(mode="after")
    def _validate_glove_vocabulary(self) -> Self:
        if self.glove and self.vocabulary == "subwords":
            raise ValueError("glove has vectors for whole words, so it requires vocabulary=words; got subwords.")
        return self


class PhaseSettings(BaseConfig):
    """The settings that the trainer reads for every phase."""

    epochs: PositiveInt
    batch_size: PositiveInt = 32
    learning_rate: PositiveFloat
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.05
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    max_grad_norm: PositiveFloat = 1.0


class MleSettings(PhaseSettings):
    epochs: PositiveInt = 10
    learning_rate: PositiveFloat = 1.5e-3
    weight_decay: Annotated[float, Field(ge=0)] = 0.1
    captions_per_image: PositiveInt = 5
    optimizer: Optimizer = "adam"
    scheduled_sampling: Annotated[float, Field(ge=0, le=1)] = 0.0
    scheduled_sampling_start: Annotated[float, Field(ge=0, lt=1)] = 0.7
    distillation_weight: Annotated[float, Field(ge=0), Neutral(0.0)] = 0.0

    @model_validator(mode="before")
    @classmethod
    def _apply_optimizer_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return OPTIMIZER_DEFAULTS.get(str(values.get("optimizer")), {}) | values


class AttributeSettings(PhaseSettings):
    epochs: PositiveInt = 10
    batch_size: PositiveInt = 128
    learning_rate: PositiveFloat = 1e-3
    weight_decay: Annotated[float, Field(ge=0)] = 1.0
    dropout: DropoutRate = 0.5


class DiscriminatorSettings(PhaseSettings):
    kind: Literal["rnn", "cnn"] = "rnn"
    epochs: PositiveInt = 3
    learning_rate: PositiveFloat = 2e-3
    width: Annotated[int, Field(ge=4)] = 256
    dropout: DropoutRate = 0.1


class GanSettings(PhaseSettings):
    epochs: Annotated[int, Field(ge=0)] = 6
    learning_rate: PositiveFloat = 1.5e-4
    lambda_: Annotated[float, Field(ge=0, le=1)] = Field(default=0.1, alias="lambda")
    reward: str = "cider"  # a key of REWARD_TERMS
    baseline: Literal["mean", "greedy"] = "mean"
    samples: PositiveInt = 5
    discriminator_learning_rate: PositiveFloat = 5e-4
    discriminator_every: PositiveInt = 1
    repetition_penalty: Annotated[float, Field(ge=0), Neutral(0.0)] = 0.0

    @field_validator("reward")
    @classmethod
    def _validate_reward_name(cls, name: str) -> str:
        if name not in REWARD_TERMS:
            raise ValueError(f"unknown reward '{name}'. {suggest_closest_name(name, REWARD_TERMS)}")
        return name

    @model_validator(mode="after")
    def _validate_sample_count(self) -> Self:
        if self.baseline == "mean" and self.samples < 2:
            raise ValueError(
                f"baseline=mean needs 2 samples or more; got samples={self.samples}. "
                "Raise samples, or set baseline to greedy."
            )
        return self


class DecodingSettings(BaseConfig):
    method: Literal["beam", "greedy", "sample"] = "beam"
    beam_size: Annotated[int, Field(ge=1, le=64)] = 3
    length_penalty: Annotated[float, Field(ge=0, le=4)] = 0.7
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    seed: Seed = 0
    rerank: bool = False

    def with_overrides(self, options: dict[str, Any]) -> Self:
        """Return a copy with `options`. An option that is specific to one method selects it, unless `method` is set."""
        values = self.model_dump()
        if options.keys() & {"beam_size", "length_penalty"}:
            values["method"] = "beam"
        if options.keys() & {"temperature", "seed"}:
            values["method"] = "sample"
        return self.parse(values | options, "Decoding options")


class CaptionOptions(DecodingSettings):
    """The options of an inference request."""

    max_length: PositiveInt  # in tokens, including the end token; at most the model's text.max_length
    n: Annotated[int, Field(ge=1, le=16)] = 1  # the maximum number of captions for an image


class ValidationSettings(BaseConfig):
    max_images: PositiveInt = 5000
    every_steps: PositiveInt | None = None


class EvaluationSettings(BaseConfig):
    test: bool = True
    meteor: bool = True
    retrieval: bool = False
    retrieval_model: Annotated[str, Field(min_length=1)] = EncoderSettings().name
