"""References to implementations that a recipe can name without importing them, or PyTorch."""

import pkgutil
from collections.abc import Callable
from typing import Any

# A class or a function, or its "module:attribute" path. Recipes and bundles hold registered names, never these paths.
EntryPoint = str | Callable[..., Any]


def load_entry_point(entry_point: EntryPoint) -> Callable[..., Any]:
    """Return the class or function that `entry_point` refers to, importing its module if necessary."""
    if isinstance(entry_point, str):
        return pkgutil.resolve_name(entry_point)
    return entry_point
