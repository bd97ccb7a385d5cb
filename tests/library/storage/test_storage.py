"""The store: failed writes, S3, URIs with credentials, and pruning."""

import contextlib
import os
import resource
import signal
import time
import uuid

import pytest
import torch

from captionry import CaptionryError
from captionry.storage.paths import Location
from captionry.storage.pruning import list_store, prune_store
from captionry.training.callbacks import TrainerCallback
from captionry.utils.errors import WriteError
from support.factories import train_plan
from support.servers import BUCKET


@contextlib.contextmanager
def limit_file_size(max_bytes):
    previous_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
        signal.signal(signal.SIGXFSZ, previous_handler)


def test_failed_checkpoint_write_keeps_previous_checkpoint(tmp_path):
    class LimitFileSizeAfterValidation(TrainerCallback):
        def on_validation(self, event):
            stack.enter_context(limit_file_size(999))

    with contextlib.ExitStack() as stack, pytest.raises(WriteError, match=r"checkpoint\.pt \(File too large\)"):
        train_plan(tmp_path / "a", callback=LimitFileSizeAfterValidation())
    assert [file.name for file in tmp_path.glob("a/stages/*/*")] == ["checkpoint.pt"]
    resumed = train_plan(tmp_path / "a")
    uninterrupted = train_plan(tmp_path / "b")
    torch.testing.assert_close(
        resumed.phases["gan"].load_weights(), uninterrupted.phases["gan"].load_weights(), rtol=0, atol=0
    )


def test_training_on_s3_store_matches_local_store(s3, tmp_path):
    remote = train_plan(f"{BUCKET}/{uuid.uuid4().hex}", {"gan.epochs": 0})
    local = train_plan(tmp_path, {"gan.epochs": 0})
    torch.testing.assert_close(remote.phases["mle"].load_weights(), local.phases["mle"].load_weights(), rtol=0, atol=0)
    remote_categories = sorted(entry["about"] for entry in list_store(str(remote.store)))
    assert remote_categories == sorted(entry["about"] for entry in list_store(tmp_path))


@pytest.mark.parametrize("uri", ["s3://key:hunter2@bucket/a", "s3://key:hun/ter2@bucket", "s3://b/a?token=hunter2"])
def test_uri_with_credentials_is_rejected_without_printing_them(uri):
    with pytest.raises(CaptionryError, match="without credentials") as raised:
        Location.from_uri(uri)
    assert "ter2" not in str(raised.value)


def test_prune_deletes_only_selected_entries_above_minimum_age(tmp_path):
    plan = train_plan(tmp_path)
    (plan.phases["gan"].directory / "result.json").delete()
    (tmp_path / "stages" / "unrelated").mkdir()
    (tmp_path / "stages" / "unrelated" / "notes.txt").write_text("not Captionry's")
    assert prune_store(tmp_path, include_finished=True) == []
    for file in tmp_path.rglob("*"):
        os.utime(file, (time.time() - 2 * 86_400,) * 2)
    assert [entry["name"] for entry in prune_store(tmp_path)] == [f"stages/{plan.phases['gan'].key}"]
    assert plan.phases["mle"].is_done()
    prune_store(tmp_path, include_finished=True)
    assert [file.name for file in tmp_path.rglob("*") if file.is_file()] == ["notes.txt"]
