"""Formatting counts, lists and suggestions for messages."""

import difflib
from collections.abc import Iterable, Sequence


def suggest_closest_name(name: str, valid_names: Iterable[str], fallback: str = "") -> str:
    """Return a sentence that suggests the closest valid name. If none is close, return `fallback` or list them all."""
    choices = sorted(valid_names)
    matches = difflib.get_close_matches(name, choices, n=1)
    if matches:
        return f"Did you mean '{matches[0]}'?"
    return fallback or f"Choose from: {', '.join(choices)}."


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_truncated_list(names: Sequence[str], max_count: int = 5) -> str:
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
