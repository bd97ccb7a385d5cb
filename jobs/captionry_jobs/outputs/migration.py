"""Upgrading the key of an output directory that the first release wrote.

That release hashed stat fingerprints into the key of a run or a search. The key now hashes content digests, so it is
the same for a copy of the data set and in any store.
"""

from collections.abc import Callable

from captionry.data.adoption import has_replaced_images
from captionry.data.dataset import Dataset, ImageKey
from captionry.storage.paths import Location, PathLike
from captionry.storage.transaction import RUN_MARKER
from captionry_jobs.outputs.locks import lock_directory
from captionry_jobs.outputs.run_directory import SEARCH_STATE_FILE


def migrate_output_key(out: PathLike, compute_key: Callable[[ImageKey], str], dataset: Dataset, store: Location) -> str:
    """Return the key of this command. If `out` has the first release's key for the same data, replace that key."""
    key = compute_key("digest")
    directory = Location.from_uri(out)
    # The marker is rewritten last, so an interrupted migration is repeated.
    files = (directory / SEARCH_STATE_FILE, directory / RUN_MARKER)
    stored_key = _read_key(directory / RUN_MARKER)
    if stored_key in (None, key):
        return key
    has_adopted_key = stored_key == compute_key("fingerprint")
    has_stat_key = stored_key == compute_key("stat_fingerprint")
    if has_adopted_key or (has_stat_key and not has_replaced_images(dataset.examples, store)):
        with lock_directory(directory):
            for file in files:
                if _read_key(file) == stored_key:
                    file.write_json(file.read_json() | {"key": key})
    return key


def _read_key(file: Location) -> str | None:
    stored = file.read_json() if file.is_file() else None
    return stored.get("key") if isinstance(stored, dict) else None
