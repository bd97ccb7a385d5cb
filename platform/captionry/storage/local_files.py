"""Listing a local directory tree. Arrow's listing follows symbolic link cycles and omits dangling links."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path


def walk_directory(root: str, recursive: bool) -> Iterator[tuple[str, os.stat_result | None]]:
    """Yield the relative path and the status of each file. The status of a dangling link is None.

    Links to directories are followed, except those to a directory that contains the link.
    """
    pending: list[tuple[str, str, frozenset[Path]]] = [(root, "", frozenset())]
    while pending:
        directory, prefix, ancestors = pending.pop()
        real_path = Path(os.path.realpath(directory))
        if real_path in ancestors:
            continue
        ancestors = ancestors.union([real_path], real_path.parents)
        for entry, status in _scan_directory(directory):
            if status is None or stat.S_ISREG(status.st_mode):
                yield replace_invalid_utf8(prefix + entry.name), status
            elif recursive and stat.S_ISDIR(status.st_mode):
                pending.append((entry.path, f"{prefix}{entry.name}/", ancestors))


def replace_invalid_utf8(path: str) -> str:
    """Replace the bytes of `path` that are not UTF-8 with U+FFFD. Arrow can neither store nor open such a path."""
    return path if path.isascii() else path.encode(errors="surrogateescape").decode(errors="replace")


def _scan_directory(directory: str) -> Iterator[tuple[os.DirEntry[str], os.stat_result | None]]:
    try:
        entries = os.scandir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return
    with entries:
        for entry in entries:
            try:
                yield entry, entry.stat()
            except OSError as error:
                if entry.is_symlink():
                    yield entry, None
                elif not isinstance(error, FileNotFoundError):  # deleted since it was listed
                    raise
