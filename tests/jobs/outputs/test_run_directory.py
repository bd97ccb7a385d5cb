"""A run directory keeps the user's files, and its results change atomically."""

import itertools
import json
import shutil
import uuid
from dataclasses import replace

import pytest

from captionry import CaptionryError
from captionry.bundle import Bundle
from captionry.recipe.phases import PHASES
from captionry.report.runs import list_runs, read_report
from captionry.search.settings import Search
from captionry.storage import transaction
from captionry.storage.paths import Location
from captionry.training.callbacks import MetricsEvent
from captionry.utils.events import LogEvent
from captionry_jobs import search
from captionry_jobs.outputs import locks
from captionry_jobs.outputs.run_directory import RunDirectory
from captionry_jobs.run import run
from captionry_jobs.score import compare
from support.servers import BUCKET
from support.trained_runs import read_visible_files

USER_FILES = [
    "model/README.md",
    "model/weights-9.safetensors",
    "model/backup/bundle.json",
    "predictions/train.json",
    "tensorboard/notes.txt",
    "tensorboard/baseline/events.out.tfevents.1",
    "trials.csv",
]


class SimulatedKill(BaseException):
    """Raised by every write from the simulated kill onwards, so that no cleanup takes effect."""


def run_recipe(trained_runs, name, out, **options):
    return run(trained_runs.data, out, recipe=trained_runs.recipes[name], store=trained_runs.store, **options)


def strip_curve_names(names):
    return {name.partition("/events.out")[0] for name in names}


def inject_failure(patch, failing_index, error_type):
    """Fail the write number `failing_index`; with `SimulatedKill`, all later ones too. Lock files are exempt."""
    counter = itertools.count()

    def wrap_operation(function):
        def run_operation(location, *arguments):
            if location.name != ".lock":
                index = next(counter)
                if index == failing_index or (index > failing_index and error_type is SimulatedKill):
                    raise error_type
            return function(location, *arguments)

        return run_operation

    for name in ("write_bytes", "delete", "delete_directory"):
        patch.setattr(Location, name, wrap_operation(getattr(Location, name)))
    patch.setattr(transaction, "_copy_file", wrap_operation(transaction._copy_file))


@pytest.mark.parametrize("has_file_record", [True, False])
def test_run_keeps_user_files_and_deletes_stale_files(trained_runs, tmp_path, has_file_record):
    out = shutil.copytree(trained_runs.old, tmp_path / "run")
    if not has_file_record:
        (out / ".run.json").write_text(json.dumps({"key": json.loads((out / ".run.json").read_text())["key"]}))
    record = (out / ".run.json").read_text()
    for name in USER_FILES:
        Location.from_uri(out / name).write_bytes(b"user content")
    expected_names = read_visible_files(out).keys()
    if not has_file_record:  # the first release wrote neither
        (out / "model" / "training-images.bin").unlink()
    run_recipe(trained_runs, "old", out)
    assert read_visible_files(out).keys() == expected_names

    (out / ".run.json").write_text(record)
    run_recipe(trained_runs, "new", out, overwrite=True)
    files = read_visible_files(out)
    assert {files.pop(name) for name in USER_FILES} == {b"user content"}
    assert strip_curve_names(files) == strip_curve_names(read_visible_files(trained_runs.new))
    assert not (out / "tensorboard" / "gan").exists()
    assert not (out / ".pending").exists()


def test_overwrite_deletes_the_curves_of_a_registered_phase(trained_runs, tmp_path, monkeypatch):
    out = shutil.copytree(trained_runs.old, tmp_path / "run")
    for phase in ("polish", "unregistered"):
        Location.from_uri(out / "tensorboard" / phase / "events.out.tfevents.1").write_bytes(b"events")
    results = Results(trained_runs.new)
    monkeypatch.setitem(PHASES, "polish", replace(PHASES["mle"], name="polish", is_enabled=lambda recipe: False))
    results.publish(out)
    assert {directory.name for directory in (out / "tensorboard").iterdir()} == {"mle", "unregistered"}


def test_optional_bundle_file_is_deleted_only_if_run_wrote_it(trained_runs, tmp_path, monkeypatch):
    save = Bundle.save

    def save_with_extra_file(bundle, directory):
        save(bundle, directory)
        (directory / "extra.bin").write_bytes(b"optional")

    extra_file = tmp_path / "model" / "extra.bin"
    with monkeypatch.context() as patch:
        patch.setattr(Bundle, "save", save_with_extra_file)
        run_recipe(trained_runs, "new", tmp_path)
    assert extra_file.exists()
    run_recipe(trained_runs, "new", tmp_path)
    assert not extra_file.exists()

    extra_file.write_text("user content")
    monkeypatch.setattr(Bundle, "save", save_with_extra_file)
    with pytest.raises(CaptionryError, match=r"extra\.bin exists"):
        run_recipe(trained_runs, "new", tmp_path)
    assert extra_file.read_text() == "user content"


def test_overwrite_interrupted_while_scoring_changes_nothing(trained_runs, tmp_path):
    def interrupt_scoring(event):
        if event == LogEvent("Scoring"):
            raise KeyboardInterrupt

    out = shutil.copytree(trained_runs.old, tmp_path / "run")
    with pytest.raises(KeyboardInterrupt):
        run_recipe(trained_runs, "new", out, overwrite=True, progress=interrupt_scoring)
    assert read_visible_files(out) == read_visible_files(trained_runs.old)
    run_recipe(trained_runs, "old", out)
    assert read_visible_files(out).keys() == read_visible_files(trained_runs.old).keys()


def test_interrupted_search_keeps_the_old_record_and_resumes(trained_runs, tmp_path, monkeypatch):
    def finish_trial(job, controller, cluster, connect, progress):
        trial = controller.start_next_trial().model_copy(deep=True)
        controller.callback.on_metrics(MetricsEvent("trial-0/mle", 1, {"loss": 1.0}))
        trial.state = "finished"
        trial.figures = {"CIDEr": 0.5, "Bleu_4": 0.5}
        controller.record(trial)

    def finish_trial_and_interrupt(*arguments):
        finish_trial(*arguments)
        raise KeyboardInterrupt

    def run_search(objective, run_trials):
        monkeypatch.setattr(search, "_run_trials", run_trials)
        settings = Search.parse({"space": {"seed": [7]}, "trials": 1, "objective": objective}, "Test")
        options = {"recipe": trained_runs.recipes["new"], "store": trained_runs.store, "overwrite": True}
        search.tune(trained_runs.data, tmp_path, search=settings, **options)

    run_search("CIDEr", finish_trial)
    old_files = read_visible_files(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        run_search("Bleu_4", finish_trial_and_interrupt)
    assert read_visible_files(tmp_path) == old_files

    run_search("Bleu_4", lambda *_: pytest.fail("A finished trial was repeated."))
    new_files = read_visible_files(tmp_path)
    assert json.loads(new_files["search.json"])["objective"] == "Bleu_4"
    assert json.loads(new_files["report.json"])["search"]["objective"] == "Bleu_4"
    assert len(new_files) == len(old_files)
    assert new_files.keys() != old_files.keys()  # the curves

    run_recipe(trained_runs, "new", tmp_path, overwrite=True)
    assert strip_curve_names(read_visible_files(tmp_path)) == strip_curve_names(read_visible_files(trained_runs.new))


class Results:
    """The results of a finished run, to publish again without scoring them."""

    def __init__(self, run_directory):
        self.key = run_directory.name
        self.bundle = Bundle.load(run_directory)
        self.report = read_report(Location.from_uri(run_directory))
        files = read_visible_files(run_directory)
        self.files = {name: content for name, content in files.items() if name.startswith("tensorboard/mle")}
        self.files["search.json"] = json.dumps({"format_version": 1, "key": self.key, "trials": []}).encode()
        # Only the predictions of `old` equal the references, so the score shows which were read.
        caption = "a dog number {} of kind 0" if self.key == "old" else "unrelated"
        predictions = [{"image_id": f"{index}.jpg", "caption": caption.format(index)} for index in range(12, 16)]
        self.files["predictions/val.json"] = json.dumps(predictions).encode()

    def publish(self, out):
        with RunDirectory.claim(str(out), self.key, overwrite=True) as directory:
            directory.start_staging()
            for name, content in self.files.items():
                (directory.staging_directory / name).write_bytes(content)
            directory.publish(self.bundle, self.report, self.key)


def read_results(out):
    return {name: (out / name).read_bytes() for name in out.list_files() if not name.startswith(".")}


@pytest.mark.parametrize(
    ("storage", "error_type", "step"),
    [
        ("local", SimulatedKill, 1),
        ("local", KeyboardInterrupt, 5),
        ("s3", SimulatedKill, 12),
        pytest.param("local", KeyboardInterrupt, 1, marks=pytest.mark.slow),
        pytest.param("s3", SimulatedKill, 1, marks=pytest.mark.slow),
    ],
)
def test_failure_at_any_write_leaves_old_or_new_results(
    trained_runs, tmp_path, request, monkeypatch, storage, error_type, step
):
    if storage == "s3":
        request.getfixturevalue("s3")
        monkeypatch.setattr(locks, "_RENEW_SECONDS", 0.05)
    root = Location.from_uri(f"{BUCKET}/{uuid.uuid4().hex}" if storage == "s3" else tmp_path)
    results = {"old": Results(trained_runs.old), "new": Results(trained_runs.new)}
    expected_files = {}
    names_by_checksum = {}
    for name, result in results.items():
        result.publish(root / name)
        expected_files[name] = read_results(root / name)
        names_by_checksum[Bundle.load(str(root / name)).checksum] = name

    outcomes = set()
    for failing_index in itertools.count(0, step):
        out = root / str(failing_index)
        results["old"].publish(out)
        with monkeypatch.context() as patch:
            inject_failure(patch, failing_index, error_type)
            try:
                results["new"].publish(out)
                break
            except error_type:
                pass

        name = names_by_checksum[Bundle.load(str(out)).checksum]
        assert names_by_checksum[Bundle.load(str(out / "model")).checksum] == name
        assert [summary.selected for summary in list_runs([str(out)])] == [results[name].report.selected]
        assert compare(str(root / name), str(out), trained_runs.data)["Bleu_1"]["difference"] == 0
        files = read_results(out)
        assert any(files.items() <= expected.items() for expected in expected_files.values())
        is_complete = files == expected_files[name]
        outcomes.add((name, is_complete))
        with RunDirectory.claim(str(out), name, overwrite=False):
            assert read_results(out) == expected_files[name]
    assert ("old", False) not in outcomes
    assert ("old", True) in outcomes
    assert ("new", error_type is KeyboardInterrupt) in outcomes
    assert error_type is SimulatedKill or ("new", False) not in outcomes


def test_model_is_loaded_again_if_it_is_replaced_during_loading(trained_runs, tmp_path, monkeypatch):
    old = Results(trained_runs.new)
    old.bundle = replace(old.bundle, scores={"version": "old"})
    old.publish(tmp_path)
    new = Results(trained_runs.old)
    read_bytes = Location.read_bytes

    def publish_before_reading_recipe(file):
        if file.name == "recipe.yaml":
            monkeypatch.undo()
            new.publish(tmp_path)
        return read_bytes(file)

    monkeypatch.setattr(Location, "read_bytes", publish_before_reading_recipe)
    loaded = Bundle.load(tmp_path)
    assert (loaded.recipe.members, loaded.scores) == (2, new.bundle.scores)
