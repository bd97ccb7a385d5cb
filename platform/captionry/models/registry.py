"""The registry that maps a recipe's `generator.kind` to a generator class."""

from captionry.config.generators import GENERATOR_SETTINGS, GeneratorSettings
from captionry.encoders.features import FeatureShape
from captionry.models.base import Generator

GENERATORS: dict[str, type[Generator]] = {}


def register_generator(settings_class: type[GeneratorSettings], generator_class: type[Generator]) -> None:
    """Make `generator_class` available to recipes and bundles, under the default of `settings_class.kind`.

    The registry is per process: each process that parses the recipe or loads the bundle must make this call first.
    """
    kind = settings_class.model_fields["kind"].default
    if not isinstance(kind, str):
        raise ValueError(
            f"{settings_class.__name__}.kind requires a string default, as in `kind: Literal['name'] = 'name'`."
        )
    registered_settings_class = GENERATOR_SETTINGS.get(kind, settings_class)
    registered_generator_class = GENERATORS.get(kind, generator_class)
    if registered_settings_class is not settings_class or registered_generator_class is not generator_class:
        raise ValueError(
            f"generator.kind={kind!r} is already registered with {registered_settings_class.__name__} and "
            f"{registered_generator_class.__name__}; got {settings_class.__name__} and {generator_class.__name__}."
        )
    generator_class.settings_class = settings_class
    GENERATOR_SETTINGS[kind] = settings_class
    GENERATORS[kind] = generator_class


def build_generator(settings: GeneratorSettings, shape: FeatureShape, vocabulary_size: int) -> Generator:
    """Return a randomly initialized generator of the class that is registered for `settings.kind`."""
    return GENERATORS[settings.kind](settings, shape, vocabulary_size)
