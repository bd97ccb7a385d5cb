"""Locking an output directory on an object store."""

import uuid

import pytest

from captionry import CaptionryError
from captionry.storage.paths import Location
from captionry_jobs.outputs import locks
from support.servers import BUCKET


def test_lock_is_exclusive_and_replaces_expired_lock(s3, monkeypatch):
    monkeypatch.setattr(locks, "_RENEW_SECONDS", 0.1)
    monkeypatch.setattr(locks, "_LEASE_TIMEOUT_SECONDS", 2)
    directory = Location.from_uri(f"{BUCKET}/{uuid.uuid4().hex}")
    (directory / ".lock").write_bytes(b"lock of a killed command")
    with locks.lock_directory(directory) as check_lock:
        with pytest.raises(CaptionryError, match="Another command"), locks.lock_directory(directory):
            pass
        check_lock()
    assert not (directory / ".lock").is_file()
