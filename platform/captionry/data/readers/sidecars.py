"""Reader for sidecar files: a text file with the name of each image, and one caption on each line."""

import functools
import posixpath
import re
from collections.abc import Iterable, Iterator

from captionry.data.columns import iterate_blocks
from captionry.data.example import Example, Split
from captionry.data.readers.caption_file import CaptionFile
from captionry.data.readers.split_names import parse_split_label
from captionry.images.file_names import find_companion_images, remove_image_suffix
from captionry.storage.paths import map_concurrently
from captionry.utils.formatting import format_count, format_truncated_list

SUFFIXES = (".txt", ".caption")

_NON_CAPTION_FILE = re.compile(r"(?:readme|licen[cs]e|classes|requirements)\.txt", re.IGNORECASE)


def get_image_stem(name: str) -> str:
    """Return `photo` for each of `photo.txt`, `photo.jpg.txt` and `photo.JPG`."""
    return remove_image_suffix(_strip_extension(name))


def read_examples(files: list[CaptionFile], images: Iterable[str]) -> Iterator[Example]:
    candidates_by_image = _pair_with_images(files, list(images))
    # Directory names are splits only if every image has one, because `train` can also be a class name.
    has_splits = all(_get_directory_split(image) for image, candidates in candidates_by_image.items() if candidates)
    # Tagging tools and `caption --sidecars` write .txt files, so a .caption file is the likelier reference caption.
    preferred_suffix = ".txt" if files[0].settings.caption_column == "txt" else ".caption"

    read_sidecar = functools.partial(_read_preferred_sidecar, preferred_suffix=preferred_suffix)
    used_names = set()
    other_names: set[str] = set()
    for block in iterate_blocks(candidates_by_image.items()):
        results = map_concurrently(files[0].location, read_sidecar, (candidates for _, candidates in block))
        for (image, candidates), (name, captions) in zip(block, results, strict=True):
            used_names.add(name)
            other_names.update(file.name for file in candidates if file.name != name)
            yield Example(image, image, captions, _get_directory_split(image) if has_splits else None)

    ignored_names = sorted(other_names - used_names)
    if ignored_names:
        note = (
            f"Ignored {format_count(len(ignored_names), 'sidecar file')} of images that have another: "
            f"{format_truncated_list(ignored_names, 3)}."
        )
        if preferred_suffix == ".caption":
            note += " A .caption file takes precedence over a .txt file, unless --caption-column is txt."
        files[0].notes.append(note)


def _pair_with_images(files: list[CaptionFile], images: list[str]) -> dict[str, list[CaptionFile]]:
    """Return the sidecar files of each image name.

    An unpaired text file denotes a missing image if its directory has paired files. If no file is paired, the text
    files are in a separate directory, and each one's name relative to that directory is an image name.
    """
    companions = find_companion_images(images)
    files_by_stem: dict[str, list[CaptionFile]] = {}
    for file in reversed(files):
        files_by_stem.setdefault(_strip_extension(file.name), []).append(file)
    pairs = {
        image: files_by_stem.get(image, []) + files_by_stem.get(remove_image_suffix(image), [])
        for image in images
        if image not in companions
    }
    paired_stems = {_strip_extension(file.name) for candidates in pairs.values() for file in candidates}
    unpaired = {
        stem: candidates
        for stem, candidates in files_by_stem.items()
        if stem not in paired_stems and not _NON_CAPTION_FILE.fullmatch(candidates[0].location.name)
    }
    if paired_stems:
        directories = set(map(posixpath.dirname, paired_stems))
        pairs |= {stem: candidates for stem, candidates in unpaired.items() if posixpath.dirname(stem) in directories}
        return pairs
    common_directory = posixpath.commonpath([posixpath.dirname(stem) for stem in unpaired] or [""])
    return {stem[len(common_directory) :].lstrip("/"): candidates for stem, candidates in unpaired.items()}


def _read_preferred_sidecar(candidates: list[CaptionFile], preferred_suffix: str) -> tuple[str, list[str]]:
    """Return the name and the captions of the first file that is not blank, starting with `preferred_suffix`."""
    for file in sorted(candidates, key=lambda file: not file.has_suffix(preferred_suffix)):
        captions = [line.strip() for _, line in file.read_lines() if not line.isspace()]
        if captions:
            return file.name, captions
    return candidates[0].name if candidates else "", []


def _get_directory_split(image: str) -> Split | None:
    """Return the split of the outermost directory in `image` that has a split label."""
    return next(filter(None, map(parse_split_label, image.split("/")[:-1])), None)


def _strip_extension(name: str) -> str:
    return name.rpartition(".")[0]
