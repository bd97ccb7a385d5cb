"""Reader for the `dataset_*.json` files of the Karpathy splits. `restval` images belong to the train split."""

from collections.abc import Iterator
from typing import Any

from captionry.data.example import Example
from captionry.data.readers.caption_file import CaptionFile
from captionry.data.readers.values import (
    InvalidFieldError,
    get_field,
    parse_captions,
    parse_groups,
    parse_id,
    parse_split,
    parse_text,
)
from captionry.utils.errors import CaptionryError

SUFFIXES = (".json",)


def matches_file(file: CaptionFile) -> bool:
    return file.head.startswith("{") and '"images"' in file.head and '"sentences"' in file.head


def read_examples(file: CaptionFile) -> Iterator[Example]:
    document = file.read_json(object_hook=_collapse_sentence)
    if not isinstance(document, dict) or not isinstance(document.get("images"), list):
        raise CaptionryError(f"{file} is not a Karpathy split file: expected the list 'images'.")
    group_column = file.settings.group_column
    for index, entry in enumerate(document["images"]):
        try:
            name = str(parse_id(get_field(entry, "filename"), "filename"))
            yield Example(
                image=name,
                image_id=parse_id(entry.get("cocoid", name), "cocoid"),
                captions=parse_captions(get_field(entry, "sentences"), "sentences"),
                split=parse_split(entry.get("split"), "split"),
                directory=parse_text(entry.get("filepath"), "filepath"),
                groups=parse_groups(entry.get(group_column), group_column) if group_column else (),
            )
        except InvalidFieldError as error:
            raise file.create_error(f"images[{index}]", error) from None


def _collapse_sentence(entry: dict[str, Any]) -> Any:
    """Replace a sentence object by its text during parsing, because the token lists would dominate memory use."""
    if "raw" in entry:
        return entry["raw"]
    if isinstance(entry.get("tokens"), list):
        return " ".join(map(str, entry["tokens"]))
    return entry
