"""COCO's results format: a JSON list of `{"image_id", "caption"}`."""

import posixpath
from collections import defaultdict
from collections.abc import Container, Sequence

from captionry.data import Example
from captionry.data.readers.values import InvalidFieldError, parse_id, parse_text
from captionry.storage.paths import Location
from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import format_truncated_list


def write_results(file: Location, examples: Sequence[Example], captions: list[str]) -> None:
    pairs = zip(examples, captions, strict=True)
    file.write_json([{"image_id": example.image_id, "caption": caption} for example, caption in pairs])


def is_results_file(file: Location) -> bool:
    """Return whether `file` is a `.json` file with exactly the content that `write_results` writes."""
    try:
        entries = file.read_json() if file.name.endswith(".json") and file.is_file() else None
    except CaptionryError:
        return False
    return isinstance(entries, list) and all(
        isinstance(entry, dict) and entry.keys() == {"image_id", "caption"} for entry in entries
    )


def read_results(
    file: Location, examples: Sequence[Example], *, partial: bool = False, optional: Container[str] = ()
) -> list[tuple[Example, str]]:
    """Return each example with its caption. An `image_id` is the dataset's id or the image's file name.

    The file may omit the `optional` images. With `partial`, it may omit any image.
    """
    return match_results(file, read_entries(file), examples, partial=partial, optional=optional)


def match_results(
    file: Location,
    entries: list[tuple[str, str]],
    examples: Sequence[Example],
    *,
    partial: bool = False,
    optional: Container[str] = (),
) -> list[tuple[Example, str]]:
    """Match `entries`, which `read_entries` returned for `file`, to `examples`. See `read_results`."""
    image_index = _ImageIndex(examples)
    captions_by_index: dict[int, str] = {}
    unknown_ids = []
    duplicate_ids = []
    for image_id, caption in entries:
        index = image_index.find_example(image_id)
        if index is None:
            unknown_ids.append(image_id)
        elif index in captions_by_index:
            duplicate_ids.append(image_id)
        else:
            captions_by_index[index] = caption
    missing_ids = [
        str(example.image_id)
        for index, example in enumerate(examples)
        if index not in captions_by_index and example.image not in optional
    ]

    errors = []
    if unknown_ids:
        errors.append(f"Unknown or ambiguous ids in this split: {format_truncated_list(unknown_ids)}. Check --split.")
    if duplicate_ids:
        errors.append(f"Duplicate ids: {format_truncated_list(duplicate_ids)}. Keep one caption for each image.")
    if missing_ids and not partial:
        errors.append(
            f"Images with no caption: {format_truncated_list(missing_ids)}. Add them, or score the rest with --partial."
        )
    if errors:
        raise CaptionryError(f"{file} does not match the split. {' '.join(errors)}")
    return [(example, captions_by_index[index]) for index, example in enumerate(examples) if index in captions_by_index]


def read_entries(file: Location) -> list[tuple[str, str]]:
    """Return the image id and the caption of each entry."""
    if not file.is_file():
        raise CaptionryError(f"There is no results file {file}. Check the path.")
    entries = file.read_json()
    expected_format = '{"image_id": ..., "caption": "..."}'
    if not isinstance(entries, list) or not entries:
        raise CaptionryError(f"{file} must contain a list of one or more {expected_format}.")
    pairs = []
    for entry_number, entry in enumerate(entries, 1):
        if not (isinstance(entry, dict) and "image_id" in entry and isinstance(entry.get("caption"), str)):
            raise CaptionryError(f"{file}: entry {entry_number} must be {expected_format}; got {str(entry)[:80]}.")
        try:
            pairs.append((str(parse_id(entry["image_id"], "image_id")), parse_text(entry["caption"], "caption")))
        except InvalidFieldError as error:
            raise CaptionryError(f"{file}, entry {entry_number}: {error}") from None
    return pairs


class _ImageIndex:
    """Finds an example by its image id, path, file name or file stem, in that order of precedence."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._lookup_tables: list[dict[str, list[int]]] = [defaultdict(list) for _ in range(4)]
        for index, example in enumerate(examples):
            file_name = posixpath.basename(example.image)
            keys = (str(example.image_id), example.image, file_name, posixpath.splitext(file_name)[0])
            for table, key in zip(self._lookup_tables, keys, strict=True):
                table[key].append(index)

    def find_example(self, image_id: str) -> int | None:
        """Return the index of the example that `image_id` identifies, or None if it is unknown or ambiguous."""
        for key in (image_id, posixpath.basename(image_id)):
            for table in self._lookup_tables:
                if len(table.get(key, ())) == 1:
                    return table[key][0]
        return None
