"""Parsers that convert a table cell or a JSON value to an id, a split, groups or captions."""

import ast
import json
import math
import re
import reprlib
import warnings
from typing import Any

from captionry.data.example import Split
from captionry.data.readers.split_names import SPLIT_NAMES, parse_split_label

_STRING_LITERAL = r"""(?:"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')"""
_STRING_LIST = re.compile(rf"\[\s*+(?:{_STRING_LITERAL}\s*+,?\s*+)*+\]")
_LITERAL_ERRORS = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)  # as `ast.literal_eval` documents
_SERIALIZED_START = re.compile(r"""[\[({][\s\[{]*+["']""")


class InvalidFieldError(Exception):
    """A value is invalid. The reader adds the file name and the position to the message."""


def get_field(entry: Any, key: str) -> Any:
    try:
        return entry[key]
    except (KeyError, TypeError):
        raise InvalidFieldError(f"missing key '{key}'.") from None


def parse_text(value: Any, column: str) -> str:
    """Return `value` as a string. Numbers are formatted, and null and NaN become ""."""
    if type(value) is str:
        return value if value.isascii() else value.encode(errors="replace").decode()  # JSON allows lone surrogates
    if value is None or (type(value) is float and math.isnan(value)):
        return ""
    if type(value) in (int, float):
        return str(value).removesuffix(".0")
    raise InvalidFieldError(f"'{column}' must be text; got {reprlib.repr(value)[:80]}.")


def parse_id(value: Any, column: str) -> int | str:
    """Return an integer or a non-empty string. pandas writes integers as floats, such as 7.0."""
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    text = parse_text(value, column).strip()
    if not text:
        raise InvalidFieldError(f"'{column}' is missing or empty.")
    return text


def parse_split(value: Any, column: str) -> Split | None:
    text = parse_text(value, column).strip()
    split = parse_split_label(text)
    if text and not split:
        raise InvalidFieldError(
            f"'{column}' must be one of {', '.join(SPLIT_NAMES)}; got '{text[:80]}'. "
            "Correct the value, or rename the column."
        )
    return split


def parse_groups(value: Any, column: str) -> tuple[str, ...]:
    text = parse_text(value, column).strip()
    return (text,) if text else ()


def parse_captions(value: Any, column: str, allow_objects: bool = False) -> list[str]:
    """Return the captions in a text, a list or Label Studio's `{"text": [...]}`, each of which may be serialized.

    Any other serialized object is an error, or with `allow_objects` one caption.
    """
    if type(value) is str and value.startswith(("[", "{", "(")):
        value = _deserialize_captions(value, column, allow_objects)
    if type(value) is str:
        return [parse_text(value, column)] if value else []
    captions = []
    for item in value if type(value) is list else [value]:
        texts = item["text"] if _is_text_area(item) else [item]
        captions += [parse_text(text, column) for text in texts]
    return list(filter(None, captions))


def _is_text_area(value: Any) -> bool:
    """Return whether `value` is `{"text": [...]}`, the Label Studio export of a TextArea with several entries."""
    return type(value) is dict and type(value.get("text")) is list


def _deserialize_captions(text: str, column: str, allow_objects: bool) -> Any:
    """Parse a collection in JSON, Python or NumPy notation. Return `text` itself if it is not a collection."""
    if _STRING_LIST.fullmatch(text):
        return list(map(_parse_string_literal, re.findall(_STRING_LITERAL, text)))
    if not _SERIALIZED_START.match(text):
        return text
    try:
        value = _parse_literal(text)
    except _LITERAL_ERRORS:
        return text
    if not isinstance(value, dict | list | tuple):
        return text
    items = [value] if isinstance(value, dict) else list(value)
    if all(item is None or type(item) is str or _is_text_area(item) for item in items):
        return items
    if allow_objects:
        return text
    raise InvalidFieldError(
        f"'{column}' contains a serialized object instead of a caption: {text[:80]}. Extract the caption from it, "
        f"or pass --caption-column {column} to read the cell verbatim."
    )


def _parse_literal(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        with warnings.catch_warnings(action="ignore"):  # unknown escape sequences warn, but are preserved
            return ast.literal_eval(text)


def _parse_string_literal(literal: str) -> str:
    try:
        return _parse_literal(literal)
    except _LITERAL_ERRORS:
        raise InvalidFieldError(f"cannot parse the string {literal[:80]} in a list of captions.") from None
