"""The overwrite rule of every command: an existing file is replaced only with `overwrite`, and an input never is."""

import os
import posixpath
from collections.abc import Hashable, Iterable

from captionry.storage.paths import Location
from captionry.utils.errors import CaptionryError


def require_writable(outputs: Iterable[Location], overwrite: bool, inputs: Iterable[Location] = ()) -> None:
    """Raise unless every one of `outputs` may be written. `inputs` is iterated only if an output exists."""
    existing = list(filter(path_exists, outputs))
    require_not_inputs(existing, inputs)
    for output in existing:
        if output.is_directory():
            raise CaptionryError(f"{output} exists and is a directory; expected a file. Choose another output path.")
    if existing and not overwrite:
        raise CaptionryError(f"{existing[0]} exists. Choose another output path, or replace it with --overwrite.")


def require_not_inputs(outputs: Iterable[Location], inputs: Iterable[Location]) -> None:
    """Raise if one of `outputs` is the same file as one of `inputs`, which is iterated only if there are outputs."""
    outputs_by_identity = {_get_identity(output): output for output in outputs}
    if not outputs_by_identity:
        return
    for input_file in inputs:
        output = outputs_by_identity.get(_get_identity(input_file))
        if output:
            alias = "" if str(output) == str(input_file) else f" (as {input_file})"
            raise CaptionryError(
                f"{output} is an input of this command{alias}, and is not replaced even with --overwrite. "
                "Choose another output path."
            )


def path_exists(location: Location) -> bool:
    """Return whether `location` is a file, a directory or a symbolic link, which may be dangling."""
    if location.scheme:
        return location.is_file() or location.is_directory()
    return os.path.lexists(location.path)


def _get_identity(file: Location) -> Hashable:
    """Return a value that is equal for all paths of one file, including symbolic links and hard links."""
    if file.scheme:
        return file.scheme, posixpath.normpath(file.path)
    try:
        status = os.stat(file.path)
    except (OSError, ValueError):  # missing, or not a valid path
        return file.path
    return status.st_dev, status.st_ino
