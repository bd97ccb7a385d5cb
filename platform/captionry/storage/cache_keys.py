"""The keys that name stages, runs, searches, feature directories and cached captions.

Keys are part of the stored formats. A setting added after the first release therefore carries `Neutral`, with the value
that reproduces the behaviour from before it existed. At that value the setting is omitted from every key.
"""

import hashlib
import json
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

KEY_LENGTH = 24


@dataclass(frozen=True)
class Neutral:
    """Field metadata, as in `Annotated[float, Neutral(0.0)]`. Stored recipes omit it, so it must be the default."""

    value: Any


def compute_cache_key(*inputs: Any) -> str:
    """Hash JSON values and pydantic models. Pass a model itself or its `get_key_fields`, never its `model_dump()`."""
    serialized = json.dumps(inputs, sort_keys=True, default=get_key_fields)
    return hashlib.sha256(serialized.encode()).hexdigest()[:KEY_LENGTH]


def get_key_fields(model: BaseModel, exclude: Container[str] = ()) -> dict[str, Any]:
    """Return the fields of `model` that enter a key: all except those in `exclude` and those at their neutral value."""
    serialized = model.model_dump(by_alias=True)
    key_fields = {}
    for name, field in type(model).model_fields.items():
        value = getattr(model, name)
        if name in exclude or Neutral(value) in field.metadata:
            continue
        key = field.alias or name
        key_fields[key] = get_key_fields(value) if isinstance(value, BaseModel) else serialized[key]
    return key_fields
