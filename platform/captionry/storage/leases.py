"""Leases that protect store entries from pruning while a command uses them.

A lease is a file in the store's `leases/` that lists glob patterns of entry names. Its holder keeps a file lock on a
local store, and rewrites the lease periodically on an object store, so a killed command's lease expires.

A command writes its lease and then waits for running prunes. A prune writes its own lease and then reads the others.
One of the two therefore always sees the other.
"""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator

from filelock import FileLock, Timeout

from captionry.storage.paths import Location
from captionry.utils.errors import CaptionryError
from captionry.utils.periodic import call_periodically

_RENEW_SECONDS = 5.0
_EXPIRY_SECONDS = 60.0
_POLL_INTERVAL_SECONDS = 0.2
_COMMAND_PREFIX = "command-"
_PRUNE_PREFIX = "prune-"


class StoreLease:
    def __init__(self, store: Location, prefix: str) -> None:
        self.store = store
        self._file = store / "leases" / f"{prefix}{uuid.uuid4().hex}.json"
        self._patterns: set[str] = set()
        self._write_lock = threading.Lock()

    def add_patterns(self, *patterns: str) -> None:
        """Protect the entries that match `patterns`, such as `features/*`. Call this before reading them."""
        self._write_patterns(*patterns)
        while self.list_active_leases(_PRUNE_PREFIX):
            time.sleep(_POLL_INTERVAL_SECONDS)

    def list_active_leases(self, prefix: str) -> list[Location]:
        """Return the leases whose names start with `prefix` and whose holders are alive. Delete the expired ones."""
        directory = self._file.parent
        stats = directory.list_files()
        now_ns = max((stat.modified_ns for stat in stats.values()), default=0)  # by the object store's clock
        active = []
        for name, stat in stats.items():
            if not (name.startswith(prefix) and name.endswith(".json")):
                continue
            file = directory / name
            if directory.scheme:
                is_active = now_ns - stat.modified_ns < _EXPIRY_SECONDS * 1e9
            else:
                is_active = _is_locked(file)
            if is_active:
                active.append(file)
            else:
                _delete_lease(file)
        return active

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(_delete_lease, self._file)
            if self.store.scheme:
                stack.enter_context(call_periodically(self._renew_lease, _RENEW_SECONDS))
            else:
                stack.enter_context(_create_lock(self._file))
            self._write_patterns()
            yield

    def _write_patterns(self, *added_patterns: str) -> None:
        with self._write_lock:
            self._patterns.update(added_patterns)
            self._file.write_json(sorted(self._patterns))

    def _renew_lease(self) -> None:
        with contextlib.suppress(OSError, CaptionryError):
            self._write_patterns()


@contextlib.contextmanager
def lease_entries(store: Location, *patterns: str) -> Iterator[StoreLease]:
    """Protect the entries that match `patterns`, and those added to the lease, until the block ends."""
    lease = StoreLease(store, _COMMAND_PREFIX)
    with lease.hold():
        lease.add_patterns(*patterns)
        yield lease


@contextlib.contextmanager
def freeze_leases(store: Location) -> Iterator[set[str]]:
    """Yield the patterns of all active leases. No command starts to use another entry until the block ends."""
    lease = StoreLease(store, _PRUNE_PREFIX)
    with lease.hold():
        patterns: set[str] = set()
        for file in lease.list_active_leases(_COMMAND_PREFIX):
            with contextlib.suppress(FileNotFoundError):  # released since the listing
                patterns.update(file.read_json())
        yield patterns


def _create_lock(lease_file: Location) -> FileLock:
    return FileLock(f"{lease_file.path}.lock", timeout=0, thread_local=False)


def _is_locked(lease_file: Location) -> bool:
    try:
        with _create_lock(lease_file):
            return False
    except (Timeout, PermissionError):  # another user's lock cannot be tested
        return True


def _delete_lease(lease_file: Location) -> None:
    with contextlib.suppress(OSError):
        lease_file.delete()
        if not lease_file.scheme:
            lease_file.with_path(f"{lease_file.path}.lock").delete()
