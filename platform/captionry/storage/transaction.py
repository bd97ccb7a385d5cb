"""Replacing the results in a run directory atomically, on file systems that cannot rename a directory.

The writer puts the new files in a staging directory, and commits them with one write of the run record, `.run.json`.
It then deletes the old files, copies the new ones to their final paths, and rewrites the record without `pending`.
While the record has `pending`, readers use the staging directory, and the next writer repeats the copy. Other programs
may then find files missing, but never old files beside new ones.
"""

import contextlib
import os
import uuid
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ValidationError

from captionry.storage.paths import Location, map_concurrently
from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import get_first_line

RUN_MARKER = ".run.json"  # in the output directory of a run
STAGING_ROOT = ".pending"


def _require_relative(path: str) -> str:
    if path.startswith("/") or ".." in path.split("/"):
        raise ValueError(f"expected a path inside the run directory; got {path!r}")
    return path


RelativePath = Annotated[str, AfterValidator(_require_relative)]


class PendingChanges(BaseModel):
    staged: list[RelativePath]
    stale: list[RelativePath]


class RunRecord(BaseModel):
    key: RelativePath  # of the data and the settings; also names the staging directory
    files: list[RelativePath] | None = None  # written by the last commit; None in the earliest runs
    revision: str | None = None  # unique to each commit
    pending: PendingChanges | None = None


def read_record(directory: Location) -> RunRecord | None:
    file = directory / RUN_MARKER
    if not file.is_file():
        return None
    try:
        return RunRecord.model_validate(file.read_json())
    except ValidationError as error:
        raise CaptionryError(f"{file} is damaged ({get_first_line(error)}). Delete it.") from error


def write_record(directory: Location, record: RunRecord) -> None:
    (directory / RUN_MARKER).write_json(record.model_dump(exclude_none=True))


def get_staging_directory(directory: Location, key: str) -> Location:
    return directory / STAGING_ROOT / key


def commit_changes(directory: Location, key: str, changes: PendingChanges) -> None:
    """Publish the files in the staging directory of `key`. The caller holds the lock of `directory`."""
    record = RunRecord(key=key, files=changes.staged, revision=uuid.uuid4().hex, pending=changes)
    try:
        write_record(directory, record)
        apply_pending_changes(directory)
    except KeyboardInterrupt:
        apply_pending_changes(directory)
        raise


def apply_pending_changes(directory: Location) -> None:
    """Complete the last commit, if it is incomplete. This is idempotent. The caller holds the lock of `directory`."""
    record = read_record(directory)
    if record is None or record.pending is None:
        return
    changes = record.pending
    staging = get_staging_directory(directory, record.key)
    missing = set(changes.staged) - staging.list_files().keys()
    if missing:
        raise CaptionryError(
            f"{staging / min(missing)} is missing, so the interrupted update of {directory} cannot be completed. "
            f"Delete {directory / RUN_MARKER}, and repeat the command with --overwrite."
        )

    map_concurrently(directory, Location.delete, [directory / name for name in changes.stale + changes.staged])
    delete_empty_directories(directory, changes.stale)
    map_concurrently(directory, lambda name: _copy_file(staging / name, directory / name), changes.staged)
    write_record(directory, record.model_copy(update={"pending": None}))
    staging.delete_directory()
    delete_empty_directories(directory, [f"{STAGING_ROOT}/{record.key}"])


def _copy_file(source: Location, target: Location) -> None:
    if not target.scheme:
        os.makedirs(target.parent.path, exist_ok=True)
    target.filesystem.copy_file(source.path, target.path)


def delete_empty_directories(directory: Location, deleted_names: list[str]) -> None:
    """Delete those parents of `deleted_names` below `directory` that are now empty."""
    parents = {str(parent) for name in deleted_names for parent in PurePosixPath(name).parents[:-1]}
    for name in sorted(parents, reverse=True):
        parent = directory / name
        if not parent.scheme:
            with contextlib.suppress(OSError):
                os.rmdir(parent.path)
        elif not parent.list_files():
            parent.delete_directory()


def resolve_committed(directory: Location) -> Location:
    """Return the directory that holds the complete results of the last commit to `directory`."""
    return _resolve_record(directory, read_record(directory))


def read_committed[Result](directory: Location, read: Callable[[Location], Result]) -> Result:
    """Call `read` with `resolve_committed(directory)`, and again whenever a writer committed during the call."""
    while True:
        record = read_record(directory)
        try:
            result = read(_resolve_record(directory, record))
        except (CaptionryError, OSError):
            if read_record(directory) == record:
                raise
        else:
            if read_record(directory) == record:
                return result


def _resolve_record(directory: Location, record: RunRecord | None) -> Location:
    return get_staging_directory(directory, record.key) if record and record.pending else directory
