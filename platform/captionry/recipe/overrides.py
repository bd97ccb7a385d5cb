"""Merging of recipe values: a recipe into the one that it extends, and dotted-key overrides into a recipe."""

from collections.abc import Mapping
from typing import Any

from captionry.config.generators import TransformerSettings
from captionry.config.sections import OPTIMIZER_DEFAULTS
from captionry.utils.errors import CaptionryError

DEFAULT_GENERATOR = TransformerSettings()

_RESETTING_KEYS = ("generator.kind", "mle.optimizer")  # changing one discards other values of its section


def parse_overrides(assignments: list[str]) -> dict[str, Any]:
    """Parse `key=value` strings. `null` becomes None; other values remain strings, which validation converts."""
    overrides = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise CaptionryError(f"--set takes key=value, as in mle.epochs=8; got '{assignment}'.")
        value = value.strip()
        overrides[key.strip()] = None if value == "null" else value
    return overrides


def apply_overrides(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the nested `values` with the dotted keys of `overrides` replaced."""
    # Resetting keys are applied first, so that they discard no other override.
    for key in sorted(overrides, key=lambda key: key not in _RESETTING_KEYS):
        nested_value = overrides[key]
        for part in reversed(key.split(".")):
            nested_value = {part: nested_value}
        values = merge_values(values, nested_value)
    return values


def merge_values(base: Any, updates: Any, section: str = "") -> Any:
    """Merge `updates` into `base` recursively. `section` is the key under which both are stored."""
    if not (isinstance(base, dict) and isinstance(updates, dict)):
        return updates
    if section == "generator" and updates.get("kind") not in (None, base.get("kind", DEFAULT_GENERATOR.kind)):
        return updates  # each kind of generator has different keys
    if section == "mle" and "optimizer" in updates:
        base = _drop_optimizer_settings(base, updates["optimizer"])
    return base | {key: merge_values(base.get(key), value, key) for key, value in updates.items()}


def _drop_optimizer_settings(mle_values: dict[str, Any], new_optimizer: Any) -> dict[str, Any]:
    """Remove the values that are specific to the previous optimizer: Adam's learning rate is far too low for SGD."""
    old_defaults = OPTIMIZER_DEFAULTS.get(str(mle_values.get("optimizer")), {})
    new_defaults = OPTIMIZER_DEFAULTS.get(str(new_optimizer), {})
    if old_defaults == new_defaults:
        return mle_values
    return {key: value for key, value in mle_values.items() if key not in old_defaults | new_defaults}
