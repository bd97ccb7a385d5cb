"""Decoding the content of text files."""

import json

from captionry.utils.errors import CaptionryError


def decode_text(data: bytes, source: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32. `source` names the file in the error message."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise CaptionryError(
            f"{source}, line {line_number}: this is not UTF-8 text. Save the file as UTF-8."
        ) from error
