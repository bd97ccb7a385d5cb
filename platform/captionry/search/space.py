"""A search space, validated against the recipe that it varies."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from captionry.pipeline.plan import get_enabled_phases
from captionry.recipe import Recipe
from captionry.recipe.phases import PHASES
from captionry.search.settings import Range, Search
from captionry.utils.errors import CaptionryError

Settings = dict[str, Any]  # values by dotted recipe key

_CHANGES_VALIDATION_SPLIT = "trials would be scored on different images"
_HAS_NO_EFFECT = "it does not change the model that is validated"
# The keys and sections that a search cannot vary, with the reason.
_FIXED_KEYS = {
    "init": "it sets the model's shape",
    "members": "a trial trains only the first",
    "data": _CHANGES_VALIDATION_SPLIT,
    "validation.max_images": _CHANGES_VALIDATION_SPLIT,
    "evaluation": _HAS_NO_EFFECT,
    "workers": _HAS_NO_EFFECT,
    "checkpoint_seconds": _HAS_NO_EFFECT,
    "decoding.rerank": _HAS_NO_EFFECT,
}


class Space:
    """`values` maps each key to a `Range` of floats, a `range` of integers, or a list of the recipe field's type."""

    def __init__(self, search: Search, recipe: Recipe) -> None:
        self.search = search
        self.recipe = recipe
        self._first_values = {key: _list_test_values(values)[0] for key, values in search.space.items()}
        self.values = {key: self._convert_values(key, values) for key, values in search.space.items()}
        if search.sampler == "grid" and self.size is None:
            key = next(key for key, values in self.values.items() if isinstance(values, Range))
            raise CaptionryError(f"A grid needs a list of values for {key}, not a range.")
        self._require_enabled_phases()

    @property
    def size(self) -> int | None:
        """The number of combinations, or None if some key has a range of floats."""
        sizes = [len(values) for values in self.values.values() if not isinstance(values, Range)]
        return math.prod(sizes) if len(sizes) == len(self.values) else None

    def get_base_settings(self) -> Settings:
        """Return the base recipe's value of each key. These may be outside the space."""
        return {key: self.recipe.get_value(key) for key in self.values}

    def contains(self, settings: Settings) -> bool:
        return all(_contains_value(self.values[key], value) for key, value in settings.items())

    def build_recipe(self, settings: Settings) -> Recipe:
        if settings == self.get_base_settings():
            return self.recipe
        return self.recipe.with_overrides(settings, "These settings")

    def iterate_grid(self, prefix: str = "") -> Iterator[Settings]:
        """Yield every combination of the discrete keys that start with `prefix`."""
        choices = {
            key: values
            for key, values in self.values.items()
            if key.startswith(prefix) and not isinstance(values, Range)
        }
        for combination in itertools.product(*choices.values()):
            yield dict(zip(choices, combination, strict=True))

    def list_shared_phases(self) -> list[str]:
        """Return the enabled phases that are identical in all trials: those before the first that a key affects."""
        sections = set(map(_get_section, self.values))
        if not sections <= PHASES.keys():  # any other section may affect every phase
            return []
        unaffected_phases = itertools.takewhile(lambda phase: phase.name not in sections, PHASES.values())
        return [phase.name for phase in unaffected_phases if phase.is_enabled(self.recipe)]

    def compute_epoch_offsets(self, recipe: Recipe) -> dict[str, int]:
        """Return, for each phase of a trial's `recipe`, the generator epochs that the trial trains before it."""
        shared_phases = self.list_shared_phases()
        offsets = {}
        epoch_count = 0
        for name, settings in get_enabled_phases(recipe).items():
            offsets[name] = epoch_count
            if PHASES[name].trains_generator and name not in shared_phases:
                epoch_count += settings.epochs
        return offsets

    def _require_enabled_phases(self) -> None:
        """Reject a key of a phase that no trial would run."""
        recipes = [self.recipe]
        for key, values in self.search.space.items():
            recipes += [self._apply_value(key, value) for value in _list_test_values(values)]
        for key in self.values:
            phase = PHASES.get(_get_section(key))
            if phase and not any(map(phase.is_enabled, recipes)):
                raise CaptionryError(
                    f"The search varies {key}, but the recipe has no {phase.name} phase. Choose another --search, or "
                    "enable that phase, as with --set gan.epochs=6."
                )

    def _convert_values(self, key: str, values: Range | list[Any]) -> Range | Sequence[Any]:
        """Validate `values`, and convert them to the type of the recipe field `key`."""
        reason = _FIXED_KEYS.get(key) or _FIXED_KEYS.get(_get_section(key))
        if reason:
            raise CaptionryError(f"A search cannot vary {key}: {reason}. Give it one value with --set.")
        converted = [self._apply_value(key, value).get_value(key) for value in _list_test_values(values)]
        if not isinstance(values, Range):
            return list(dict.fromkeys(converted))
        low, high = converted
        if type(low) not in (int, float):
            raise CaptionryError(f"{key} is not numeric, so the search needs a list of values for it, not a range.")
        return range(low, high + 1) if isinstance(low, int) else values

    def _apply_value(self, key: str, value: Any) -> Recipe:
        """Return a recipe with `key` set to `value`.

        The value may be valid only together with the other keys, like a field of another generator, or only alone.
        """
        try:
            return self.recipe.with_overrides(self._first_values | {key: value}, "The search")
        except CaptionryError:
            return self.recipe.with_overrides({key: value}, "The search")


def _get_section(key: str) -> str:
    return key.partition(".")[0]


def _list_test_values(values: Range | list[Any]) -> list[Any]:
    """Return the values to validate: the bounds of a range, or all items of a list."""
    return [values.low, values.high] if isinstance(values, Range) else values


def _contains_value(values: Range | Sequence[Any], value: Any) -> bool:
    if isinstance(values, Range):
        return value is not None and values.low <= value <= values.high
    return value in values
