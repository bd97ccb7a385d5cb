"""Classifying files by name."""

import re
from collections.abc import Sequence

_PRIMARY_SUFFIXES = "jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|hei[cf]"
# Often stored beside a JPEG of the same photo. Those without a decoder are listed so that they get an error row.
_SECONDARY_SUFFIXES = (
    "jpe|mpo|hif|apng|jp2|j2k|jp[fx]|p[bgnp]m"
    "|jxl|jxr|psd|tga|qoi|exr"
    "|dng|cr[23w]|nef|nrw|arw|sr[2fw]|raf|orf|rw[2l]|pef|x3f|3fr|iiq|erf|kdc|mrw"
)
IMAGE_SUFFIX = rf"\.(?:{_PRIMARY_SUFFIXES}|{_SECONDARY_SUFFIXES})"

_IMAGE = re.compile(rf"{IMAGE_SUFFIX}\Z", re.IGNORECASE)
_PRIMARY_IMAGE = re.compile(rf"\.(?:{_PRIMARY_SUFFIXES})\Z", re.IGNORECASE)
_IGNORED_FILE = re.compile(r"(?:^|/)(?:\.|__MACOSX/|@eaDir/|Thumbs\.db\Z|desktop\.ini\Z)")


def is_image_name(path: str) -> bool:
    return bool(_IMAGE.search(path[-5:]))


def remove_image_suffix(path: str) -> str:
    return path.rpartition(".")[0] if is_image_name(path) else path


def find_companion_images(paths: Sequence[str]) -> set[str]:
    """Return paths such as `a.nef` beside `a.jpg`. A sidecar `a.txt` belongs to `a.jpg` only."""
    secondary_paths = {path for path in paths if not _PRIMARY_IMAGE.search(path[-5:])}
    if not secondary_paths:
        return set()
    primary_stems = {remove_image_suffix(path) for path in paths if path not in secondary_paths}
    return {path for path in secondary_paths if remove_image_suffix(path) in primary_stems}


def is_ignored_file(relative_path: str) -> bool:
    """Return whether the path is hidden, or is metadata written by an operating system."""
    return bool(_IGNORED_FILE.search(relative_path))
