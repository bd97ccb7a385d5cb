"""The typed model of a recipe, and the checks that span several of its sections."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, SerializeAsAny, field_validator, model_validator
from pydantic.fields import FieldInfo

from captionry.config.generators import GENERATOR_SETTINGS, GeneratorSettings
from captionry.config.sections import (
    RERANK_UNSUPPORTED,
    AttributeSettings,
    BaseConfig,
    DataSettings,
    DecodingSettings,
    DiscriminatorSettings,
    EncoderSettings,
    EvaluationSettings,
    GanSettings,
    MleSettings,
    PositiveFloat,
    PositiveInt,
    Precision,
    Seed,
    TextSettings,
    ValidationSettings,
)
from captionry.recipe.overrides import DEFAULT_GENERATOR, apply_overrides
from captionry.storage.cache_keys import Neutral
from captionry.utils.formatting import suggest_closest_name


class Recipe(BaseConfig):
    """The settings of one run. Bundles store the fields in this order, and their checksums depend on it."""

    init: Annotated[str, Field(min_length=1)] | None = None
    seed: Seed = 0
    members: Annotated[int, Field(ge=1, le=16)] = 1
    workers: PositiveInt | None = None
    precision: Precision = "auto"
    checkpoint_seconds: PositiveFloat = 120
    data: DataSettings = DataSettings()
    encoder: EncoderSettings = EncoderSettings()
    text: TextSettings = TextSettings()
    generator: SerializeAsAny[GeneratorSettings] = DEFAULT_GENERATOR
    attributes: AttributeSettings = AttributeSettings()
    mle: MleSettings = MleSettings()
    discriminator: DiscriminatorSettings = DiscriminatorSettings()
    gan: GanSettings = GanSettings()
    decoding: DecodingSettings = DecodingSettings()
    validation: ValidationSettings = ValidationSettings()
    evaluation: EvaluationSettings = EvaluationSettings()

    @field_validator("generator", mode="before")
    @classmethod
    def _parse_generator_section(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        kind = str(values.get("kind", DEFAULT_GENERATOR.kind))
        if kind not in GENERATOR_SETTINGS:
            raise ValueError(f"unknown kind '{kind}'. {suggest_closest_name(kind, GENERATOR_SETTINGS)}")
        return GENERATOR_SETTINGS[kind].model_validate(values)

    @model_validator(mode="after")
    def _validate_reranking(self) -> Self:
        if self.decoding.rerank and not self.generator.supports_reranking:
            raise ValueError(RERANK_UNSUPPORTED)
        return self

    @model_validator(mode="after")
    def _validate_initialization(self) -> Self:
        if self.init and self.text.glove:
            raise ValueError(
                f"init={self.init} and text.glove={self.text.glove} both initialize the embeddings. Unset one."
            )
        if self.mle.distillation_weight and not self.init:
            raise ValueError(
                f"mle.distillation_weight={self.mle.distillation_weight} requires init, the teacher model. "
                "Set init, or unset mle.distillation_weight."
            )
        return self

    @classmethod
    def add_section(cls, name: str, default: BaseConfig) -> None:
        """Add a top-level section. Cache keys and stored recipes omit it while it equals `default`."""
        if name in cls.model_fields:
            raise ValueError(f"Recipe already has a key named '{name}'.")
        annotation: Any = Annotated[type(default), Neutral(default)]
        cls.model_fields[name] = FieldInfo.from_annotated_attribute(annotation, default)
        cls.model_rebuild(force=True)

    def with_overrides(self, overrides: Mapping[str, Any], source: str) -> Self:
        """Return a copy with the dotted keys of `overrides` replaced. `source` prefixes validation errors."""
        return self.parse(apply_overrides(self.model_dump(exclude_unset=True), overrides), source)

    def get_value(self, key: str) -> Any:
        """Return the value of a dotted key, or None if this recipe has no such key."""
        value: Any = self.model_dump()
        for part in key.split("."):
            if not isinstance(value, dict):
                return None
            value = value.get(part)
        return value
