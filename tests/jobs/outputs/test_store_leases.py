"""Pruning never deletes an entry that a running command uses."""

import contextlib
import shutil
import sys
import threading
import uuid

import pytest

from captionry.search.settings import Search
from captionry.storage import leases
from captionry.storage.paths import Location
from captionry.storage.pruning import list_store, prune_store
from captionry.utils.events import LogEvent, ProgressEvent
from captionry_jobs import caption, search
from captionry_jobs.evaluate import evaluate
from captionry_jobs.extract import extract
from captionry_jobs.run import run
from support.commands import Command
from support.servers import BUCKET

USED_ENTRY = f"features/{'a' * 24}"
UNUSED_ENTRY = f"features/{'b' * 24}"
HOLD_LEASE_SCRIPT = """
import sys, time
from captionry.storage import leases
from captionry.storage.paths import Location
leases._RENEW_SECONDS = 0.2
with leases.lease_entries(Location.from_uri(sys.argv[1]), sys.argv[2]):
    print("leased", flush=True)
    time.sleep(400)
"""


@pytest.fixture
def store(trained_runs, tmp_path):
    return shutil.copytree(trained_runs.store, tmp_path / "store")


def prune_all(store):
    return [entry["name"] for entry in prune_store(str(store), include_finished=True, days=0)]


def test_prune_during_run_deletes_only_entries_of_other_runs(trained_runs, store, tmp_path):
    deleted = []

    def prune_before_scoring(event):
        if event in (LogEvent("Every phase is in the store"), LogEvent("Scoring")):
            deleted.extend(prune_all(store))

    run(trained_runs.data, tmp_path, recipe=trained_runs.recipes["new"], store=store, progress=prune_before_scoring)
    assert sorted(name.partition("-")[0] for name in deleted) == ["stages/gan"] * 2 + ["stages/mle"] * 2
    assert prune_all(store)
    assert list_store(store) == []


def test_prune_during_tune_keeps_features_and_stages(trained_runs, store, tmp_path, monkeypatch):
    def prune_and_interrupt(*_):
        assert [name for name in prune_all(store) if name.startswith(("features", "stages"))] == []
        raise KeyboardInterrupt

    monkeypatch.setattr(search, "_run_trials", prune_and_interrupt)
    settings = Search.parse({"space": {"seed": [1, 2]}}, "Test")
    with pytest.raises(KeyboardInterrupt):
        search.tune(trained_runs.data, tmp_path, search=settings, recipe=trained_runs.recipes["new"], store=store)
    assert prune_all(store)


def test_prune_during_evaluate_keeps_features_and_predictions(trained_runs, store):
    prune_lock = threading.Lock()

    def prune_on_every_event(_event):
        # Pruning logs a message, which arrives here as another event.
        if not prune_lock.locked():
            with prune_lock:
                prune_all(store)

    (store / "predictions").mkdir(exist_ok=True)
    (store / "predictions" / "user.json").write_text("[]")
    evaluate(trained_runs.data, trained_runs.new, store=store, meteor=False, progress=prune_on_every_event)
    assert {entry["about"] for entry in list_store(store)} - {"readings"} == {"features", "predictions"}
    prune_all(store)
    assert [file.name for file in store.rglob("*") if file.is_file()] == ["user.json"]


def test_prune_during_extract_keeps_its_features(trained_runs, store):
    def prune_after_indexing(event):
        if isinstance(event, LogEvent) and "are in the store" in event.text:
            prune_all(store)

    extract(trained_runs.data, recipe=trained_runs.recipes["new"], store=store, progress=prune_after_indexing)
    assert {entry["about"] for entry in list_store(store)} - {"readings"} == {"features"}


def test_prune_during_caption_keeps_its_captions(trained_runs, tmp_path, monkeypatch):
    def prune_on_progress(event):
        if isinstance(event, ProgressEvent):
            prune_all(tmp_path)

    monkeypatch.setattr(caption, "_CACHE_BATCH_SIZE", 4)
    caption.caption_files(trained_runs.data, trained_runs.new, list, store=tmp_path, progress=prune_on_progress)
    assert len(list(tmp_path.glob("captions/*/*.parquet"))) == 5


@pytest.mark.parametrize("storage", ["local", "s3"])
def test_entries_of_a_killed_command_become_prunable(tmp_path, request, monkeypatch, storage):
    if storage == "s3":
        request.getfixturevalue("s3")
    store = Location.from_uri(f"{BUCKET}/{uuid.uuid4().hex}" if storage == "s3" else tmp_path)
    for entry in (USED_ENTRY, UNUSED_ENTRY):
        (store / entry / "0.parquet").write_bytes(b"")
    with Command("-c", HOLD_LEASE_SCRIPT, store, USED_ENTRY, program=[sys.executable]) as command:
        command.wait_for("leased")
        (lease_name,) = (name for name in (store / "leases").list_files() if name.endswith(".json"))
        lease_file = store / "leases" / lease_name
        if storage == "s3":
            first_stat = lease_file.get_stat()
            command.wait_until(lambda: lease_file.get_stat().modified_ns > first_stat.modified_ns)
        assert prune_all(store) == [UNUSED_ENTRY]
    monkeypatch.setattr(leases, "_EXPIRY_SECONDS", 0)
    assert prune_all(store) == [USED_ENTRY]
    assert store.list_files() == {}


def test_command_waits_for_a_running_prune(tmp_path, monkeypatch):
    store = Location.from_uri(tmp_path)
    prune = contextlib.ExitStack()
    assert prune.enter_context(leases.freeze_leases(store)) == set()
    has_waited = threading.Event()

    def finish_prune(_seconds):
        prune.close()
        has_waited.set()

    monkeypatch.setattr(leases.time, "sleep", finish_prune)
    with prune, leases.lease_entries(store, USED_ENTRY):
        assert has_waited.is_set()
