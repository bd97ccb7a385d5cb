"""Temporary changes to process-wide state."""

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` inside the block. On exit, also revert every variable that the block itself changed."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


@contextlib.contextmanager
def override_attribute(target: object, name: str, value: object) -> Iterator[None]:
    """Set the attribute `name` of `target` inside the block."""
    original = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original)
