"""Expanding files, directories and glob patterns to a list of images."""

import fnmatch
import functools
import itertools
import os
import posixpath
from collections.abc import Iterator, Sequence

import numpy as np
from pyarrow import compute

from captionry.data import Example, ExampleTable
from captionry.data.identity import identify_images
from captionry.images.file_names import is_ignored_file, is_image_name
from captionry.storage.local_files import replace_invalid_utf8
from captionry.storage.paths import FileStat, Location
from captionry.storage.uris import refuse_credentials
from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import format_truncated_list

_WILDCARDS = set("*?[")


def list_images(paths: Sequence[str]) -> ExampleTable:
    """Return each image once, with `image` as the user wrote it and `path` absolute.

    A missing file has an empty fingerprint. The order is that of `paths`, and by name within each of them.
    """
    paths = [replace_invalid_utf8(path) for path in paths]
    image_counts: list[int] = []  # for each of `paths`

    def iterate_examples() -> Iterator[Example]:
        for path in paths:
            image_count = 0
            for image, file, file_stat in _expand_path(path):
                image_count += 1
                fingerprint = file.compute_fingerprint(file_stat) if file_stat else ""
                yield Example(image, image, [], path=str(file), fingerprint=fingerprint)
            if not image_count:
                raise CaptionryError(f"There is no image at {path}. Check the path.")
            image_counts.append(image_count)

    images = ExampleTable.from_rows(iterate_examples())
    if images.is_in("fingerprint", [""]).all():
        invalid_paths = [path for path in images.iterate_column("image") if "\N{REPLACEMENT CHARACTER}" in path]
        if invalid_paths:
            raise CaptionryError(
                f"These paths are not valid UTF-8: {format_truncated_list(invalid_paths)}. Rename them."
            )
        raise CaptionryError(f"There is no image at {format_truncated_list(paths)}. Check the path.")
    name_order = images.argsort_by("image")
    path_indices = np.repeat(np.arange(len(paths)), image_counts)
    images = images[name_order[path_indices[name_order].argsort(stable=True)]]
    return images.drop_duplicates("path") if len(paths) > 1 else images


def identify_listed_images(images: ExampleTable, store: Location) -> ExampleTable:
    """Return the result of `list_images` with fingerprints that identify each image's content in `store`."""
    path_range = compute.min_max(images.column("path")).as_py()
    first_parts = posixpath.dirname(path_range["min"] or "").split("/")
    last_parts = posixpath.dirname(path_range["max"] or "").split("/")
    root = "/".join(os.path.commonprefix([first_parts, last_parts]))  # noqa: RUF071 (compares whole components)
    return identify_images(images, store, root, open_path)


def open_path(path: str) -> Location:
    """Return `Location.from_uri(path)`, but reuse one client per bucket and allow any character in an object key."""
    scheme, _, remote_path = path.partition("://")
    if not remote_path or scheme == "file":
        return Location.from_uri(path)
    bucket = remote_path.partition("/")[0]
    return _open_bucket(f"{scheme}://{bucket}").with_path(remote_path)


@functools.cache
def _open_bucket(uri: str) -> Location:
    return Location.from_uri(uri)


def _expand_path(path: str) -> Iterator[tuple[str, Location, FileStat | None]]:
    """Yield the name, location and stat of each image. An existing path is literal, even if it has wildcards."""
    refuse_credentials(path)  # `open_path` checks only the text before the first slash
    parts = path.rstrip("/").split("/")
    literal_parts = list(itertools.takewhile(_WILDCARDS.isdisjoint, parts))
    root = open_path(path)
    directory = path
    pattern_parts: list[str] = []
    if not root.is_directory():
        file_stat = root.get_stat()
        if file_stat or literal_parts == parts:
            yield path, root, file_stat
            return
        directory = "/".join([*literal_parts, ""])
        pattern_parts = parts[len(literal_parts) :]
        root = open_path(directory or ".")
    matches_only_files = len(pattern_parts) == 1 and is_image_name(pattern_parts[0])
    for name, file_stat in root.list_entries(recursive=not matches_only_files):
        if is_image_name(name) and not is_ignored_file(name) and _matches_pattern(name.split("/"), pattern_parts):
            yield posixpath.join(directory, name), root / name, file_stat


def _matches_pattern(parts: list[str], pattern_parts: list[str]) -> bool:
    """Match path components against glob components. A pattern that matches a directory matches all of its files."""
    if not pattern_parts:
        return True
    if pattern_parts[0] == "**":
        return any(_matches_pattern(parts[start:], pattern_parts[1:]) for start in range(len(parts)))
    if not parts or not fnmatch.fnmatchcase(parts[0], pattern_parts[0]):
        return False
    return _matches_pattern(parts[1:], pattern_parts[1:])
