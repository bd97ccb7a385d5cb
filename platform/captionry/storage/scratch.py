"""Temporary directories in the store, which every node can read."""

import contextlib
import uuid
from collections.abc import Iterator

from captionry.storage.paths import Location
from captionry.utils.errors import StorageError


@contextlib.contextmanager
def create_scratch_directory(store: Location) -> Iterator[Location]:
    """Yield a new directory in `store`, and delete it when the block ends. Pruning deletes what a crash leaves."""
    directory = store / "scratch" / uuid.uuid4().hex
    try:
        yield directory
    finally:
        with contextlib.suppress(OSError, StorageError):
            directory.delete_directory()
