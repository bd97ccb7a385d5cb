"""Writing `photo.txt` next to `photo.jpg`, without shadowing a caption file that has another name."""

import functools
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from captionry.data import ExampleTable
from captionry.data.columns import TEXT, iterate_blocks
from captionry.data.readers.sidecars import SUFFIXES
from captionry.images.file_names import find_companion_images, is_image_name, remove_image_suffix
from captionry.inference.batch.inputs import open_path
from captionry.inference.batch.outputs import Row
from captionry.storage.overwrite import require_writable
from captionry.storage.paths import Location, map_concurrently
from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import format_truncated_list

_WRITE_BATCH_SIZE = 64


class Sidecars:
    """Writes each caption to a text file in the directory of its image."""

    def __init__(self, overwrite: bool) -> None:
        self._overwrite = overwrite

    def select_images(self, images: ExampleTable, inputs: Iterable[Location]) -> ExampleTable:
        """Return the images whose sidecar may be written. Raise if one would replace a file among `inputs`."""
        images = images[~images.is_in("path", find_companion_images(list(images.iterate_column("path"))))]
        _require_distinct_sidecars(images)
        index_directory = functools.cache(_index_caption_files)
        is_selected = np.zeros(len(images), bool)
        replaced_paths = []
        for index, path in enumerate(images.iterate_column("path")):
            directory, name = posixpath.split(path)
            sidecar = _get_sidecar_path(name)
            caption_files = index_directory(directory).get(posixpath.splitext(name)[0], set())
            # The sidecar of `a.jpg.png` would be read as the captions of `a.jpg`.
            caption_files = caption_files | index_directory(directory).get(_get_image_stem(sidecar), set())
            if not caption_files:
                is_selected[index] = True
            elif self._overwrite and caption_files == {sidecar}:
                is_selected[index] = True
                replaced_paths.append(_get_sidecar_path(path))
        require_writable(map(open_path, replaced_paths), self._overwrite, inputs)
        return images[is_selected]

    def write(self, rows: Iterable[Row]) -> None:
        for block in iterate_blocks(rows, _WRITE_BATCH_SIZE):
            map_concurrently(open_path(block[0]["image"]), self._write_row, block)

    def _write_row(self, row: Row) -> None:
        if "caption" not in row:
            return
        image = row["image"]
        sidecar = _get_sidecar_path(image)
        # A caption file may have been created since `select_images`.
        protected_paths = {base + suffix for base in (image, posixpath.splitext(image)[0]) for suffix in SUFFIXES}
        if self._overwrite:
            protected_paths.remove(sidecar)
        if not any(open_path(path).is_file() for path in protected_paths):
            line = " ".join(row["caption"].splitlines())  # each line is read as a caption
            open_path(sidecar).write_bytes(f"{line}\n".encode())


def _get_sidecar_path(image: str) -> str:
    return posixpath.splitext(image)[0] + ".txt"


def _get_image_stem(caption_file: str) -> str:
    return remove_image_suffix(caption_file.rpartition(".")[0])


def _index_caption_files(directory_path: str) -> dict[str, set[str]]:
    """Return the names of the caption files in a directory, by the stem of the image that they belong to."""
    directory = open_path(directory_path)
    if directory.scheme:
        names = [name for name, _ in directory.walk(recursive=False)]
    else:
        names = os.listdir(directory.path) if directory.is_directory() else []  # includes dangling links
    image_stems = defaultdict(set)
    for stem in map(remove_image_suffix, filter(is_image_name, names)):
        image_stems[stem.casefold()].add(stem)

    caption_files = defaultdict(set)
    for name in names:
        if name.lower().endswith(SUFFIXES):
            stem = _get_image_stem(name)
            similar_stems = image_stems.get(stem.casefold(), set())
            matching_stems = {stem} if stem in similar_stems else {stem, *similar_stems}
            for image_stem in matching_stems:
                caption_files[image_stem].add(name)
    return caption_files


def _require_distinct_sidecars(images: ExampleTable) -> None:
    names = (pa.array(block, TEXT) for block in iterate_blocks(map(_get_sidecar_path, images.iterate_column("path"))))
    sidecars = images.with_columns(path=pa.concat_arrays(list(names)))
    if len(sidecars.drop_duplicates("path")) < len(sidecars):
        counts = sidecars.column("path").value_counts()
        duplicate_paths = counts.field("values").filter(counts.field("counts").to_numpy() > 1)
        raise CaptionryError(
            f"Several images would share {format_truncated_list(duplicate_paths.to_pylist())}. "
            "Rename them, or use --output instead."
        )
