"""An exclusive lock on an output directory, on a local disk or in an object store."""

import contextlib
import itertools
import time
import uuid
from collections.abc import Callable, Iterator

from filelock import FileLock, Timeout

from captionry.storage.paths import Location
from captionry.utils.errors import CaptionryError
from captionry.utils.periodic import call_periodically

_RENEW_SECONDS = 2
_LEASE_TIMEOUT_SECONDS = 15


@contextlib.contextmanager
def lock_directory(directory: Location) -> Iterator[Callable[[], None]]:
    """Lock `directory`, and yield a function that raises if the lock was lost. Call it before replacing any file."""
    locked_error = CaptionryError(f"Another command is writing to {directory}. Wait, or use another --out.")
    if directory.scheme:
        with _hold_lease(directory / ".lock", locked_error) as check_held:
            yield check_held
        return
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock((directory / ".lock").path, timeout=0))
        except Timeout:
            raise locked_error from None
        except OSError as error:
            raise CaptionryError(f"Cannot write to {directory} ({error.strerror}). Use another --out.") from error
        yield lambda: None


@contextlib.contextmanager
def _hold_lease(file: Location, locked_error: CaptionryError) -> Iterator[Callable[[], None]]:
    """Emulate a lock in an object store. The holder rewrites `file` periodically, and an unchanged file expires."""
    holder_id = uuid.uuid4().hex.encode()
    renewal_numbers = itertools.count()

    def read_lease() -> bytes:
        try:
            return file.read_bytes()
        except FileNotFoundError:
            return b""

    def check_held() -> None:
        if not read_lease().startswith(holder_id):
            raise locked_error

    def renew_lease() -> None:
        with contextlib.suppress(OSError, CaptionryError):
            check_held()
            file.write_bytes(b"%s %d" % (holder_id, next(renewal_numbers)))

    initial_content = read_lease()
    deadline = time.monotonic() + _LEASE_TIMEOUT_SECONDS
    while initial_content and time.monotonic() < deadline:
        time.sleep(_RENEW_SECONDS / 2)
        content = read_lease()
        if not content:
            break  # The holder has released the lease.
        if content != initial_content:
            raise locked_error
    file.write_bytes(holder_id)
    time.sleep(_RENEW_SECONDS / 2)  # If two commands start together, the later write wins.
    check_held()
    try:
        with call_periodically(renew_lease, _RENEW_SECONDS):
            yield check_held
    finally:
        with contextlib.suppress(OSError, CaptionryError):
            check_held()
            file.delete()
