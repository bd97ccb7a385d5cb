"""Reader for JSON Lines, and for a JSON list of the same records."""

import contextlib
import json
import reprlib
from collections.abc import Iterator
from typing import Any

from captionry.data.example import Example
from captionry.data.readers.caption_file import JSON_DEPTH_MESSAGE, CaptionFile
from captionry.data.readers.fields import ColumnMapping, has_required_columns
from captionry.data.readers.values import InvalidFieldError

SUFFIXES = (".jsonl", ".ndjson", ".json")


def matches_file(file: CaptionFile) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        first_record, _ = json.JSONDecoder().raw_decode(file.head.removeprefix("[").lstrip())
        if isinstance(first_record, dict):
            is_results_file = file.head.startswith("[") and first_record.keys() == {"image_id", "caption"}
            return not is_results_file and has_required_columns(list(first_record), file.settings)
    return False


def read_examples(file: CaptionFile) -> Iterator[Example]:
    is_list = file.head.startswith("[")
    entries = enumerate(file.read_json(), 1) if is_list else file.read_lines()
    mappings: dict[tuple[str, ...], ColumnMapping] = {}
    for entry_number, entry in entries:
        if not is_list and entry.isspace():
            continue
        try:
            record = entry if is_list else _parse_line(entry)
            if not isinstance(record, dict):
                raise InvalidFieldError(
                    f"expected an object with an image and a caption; got {reprlib.repr(record)[:80]}."
                )
            keys = tuple(record)
            if keys not in mappings:
                mappings[keys] = ColumnMapping(keys, file)
            yield mappings[keys].build_example(list(record.values()))
        except InvalidFieldError as error:
            raise file.create_error(f"{'entry' if is_list else 'line'} {entry_number}", error) from None


def _parse_line(line: str) -> Any:
    try:
        return json.loads(line)
    except RecursionError:
        raise InvalidFieldError(JSON_DEPTH_MESSAGE) from None
    except ValueError as error:
        raise InvalidFieldError(
            f"invalid JSON ({getattr(error, 'msg', error)}). Each record must be on one line."
        ) from None
