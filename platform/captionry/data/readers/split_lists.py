"""Split list files in the directory of a caption file, with one image name on each line."""

import posixpath
from typing import NamedTuple

import pyarrow as pa

from captionry.data.columns import TEXT
from captionry.data.example import SPLITS, Split
from captionry.data.table import ExampleTable
from captionry.images.file_names import remove_image_suffix
from captionry.storage.paths import Location
from captionry.utils.errors import CaptionryError

_LIST_FILE_NAMES: dict[Split, tuple[str, str]] = {
    "train": ("Flickr_8k.trainImages.txt", "train.txt"),
    "val": ("Flickr_8k.devImages.txt", "val.txt"),
    "test": ("Flickr_8k.testImages.txt", "test.txt"),
}


class _ListEntry(NamedTuple):
    split: Split
    image: str


def assign_listed_splits(examples: ExampleTable, directory: Location) -> tuple[ExampleTable, list[str]]:
    """Return `examples` with the splits listed in `directory`, and the listed images that have no example.

    The lists are ignored if any example already has a split, or if they contain none of the examples.
    """
    if examples.is_in("split", SPLITS).any():
        return examples, []
    entries = _read_split_lists(directory)
    if not entries:
        return examples, []
    keys = list(map(_get_image_key, examples.iterate_column("image")))
    if entries.keys().isdisjoint(keys):
        return examples, []
    splits = pa.array([entries[key].split if key in entries else None for key in keys], TEXT)
    uncaptioned_images = sorted(entries[key].image for key in entries.keys() - keys)
    return examples.with_columns(split=splits), uncaptioned_images


def _read_split_lists(directory: Location) -> dict[str, _ListEntry]:
    entries: dict[str, _ListEntry] = {}
    for split, names in _LIST_FILE_NAMES.items():
        file = next((directory / name for name in names if (directory / name).is_file()), None)
        if file is None:
            continue
        for line_number, line in enumerate(file.iterate_lines(strict=True), 1):
            image = line.strip()
            if not image:
                continue
            entry = entries.setdefault(_get_image_key(image), _ListEntry(split, image))
            if entry.split != split:
                raise CaptionryError(
                    f"{file}, line {line_number}: {image} is also in the {entry.split} split. Remove it from one list."
                )
    return entries


def _get_image_key(image: str) -> str:
    """Return the normalized name without its extension, which the lists of Flickr30k omit."""
    return remove_image_suffix(posixpath.normpath(image))
