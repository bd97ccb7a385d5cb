"""Reader for COCO captions JSON and compatible files. The split is taken from the file name."""

from collections.abc import Iterator
from typing import Any

from captionry.data.example import Example
from captionry.data.readers.caption_file import CaptionFile
from captionry.data.readers.values import InvalidFieldError, get_field, parse_groups, parse_id, parse_text
from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import format_count

SUFFIXES = (".json",)

_REQUIRED_LISTS = ("images", "annotations")


def matches_file(file: CaptionFile) -> bool:
    sample = file.head + file.tail
    has_lists = file.head.startswith("{") and ('"images"' in sample or '"annotations"' in sample)
    return has_lists and ('"caption"' in sample or "caption" in file.location.name.lower())


def read_examples(file: CaptionFile) -> Iterator[Example]:
    document = file.read_json()
    if not isinstance(document, dict) or not all(isinstance(document.get(key), list) for key in _REQUIRED_LISTS):
        raise CaptionryError(f"{file} is not a COCO captions file: expected the lists 'images' and 'annotations'.")
    # `pop` frees each list as soon as it is parsed.
    examples = _parse_images(document.pop("images"), file)
    _add_captions(examples, document.pop("annotations"), file)
    return iter(examples.values())


def _parse_images(entries: list[Any], file: CaptionFile) -> dict[str, Example]:
    """Return an example without captions for each entry, by image id."""
    group_column = file.settings.group_column
    examples: dict[str, Example] = {}
    for index, entry in enumerate(entries):
        try:
            image_id = parse_id(get_field(entry, "id"), "id")
            name = str(parse_id(get_field(entry, "file_name"), "file_name"))
            if str(image_id) in examples:
                raise InvalidFieldError(f"duplicate image id {image_id}; ids must be unique.")
            groups = parse_groups(entry.get(group_column), group_column) if group_column else ()
        except InvalidFieldError as error:
            raise file.create_error(f"images[{index}]", error) from None
        examples[str(image_id)] = Example(name, image_id, [], file.split, file.split_label, groups=groups)
    return examples


def _add_captions(examples: dict[str, Example], annotations: list[Any], file: CaptionFile) -> None:
    flagged_count = 0
    for index, entry in enumerate(annotations):
        try:
            image_id = str(parse_id(get_field(entry, "image_id"), "image_id"))
            if image_id not in examples:
                raise InvalidFieldError(f"image_id {image_id} is not in 'images'.")
            if entry.get("is_rejected") or entry.get("is_precanned"):  # VizWiz flags spam and boilerplate captions
                flagged_count += 1
            else:
                examples[image_id].captions.append(parse_text(get_field(entry, "caption"), "caption"))
        except InvalidFieldError as error:
            raise file.create_error(f"annotations[{index}]", error) from None
    if flagged_count:
        file.notes.append(f"Skipped {format_count(flagged_count, 'rejected or precanned caption')} in {file.name}.")
