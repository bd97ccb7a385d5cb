"""Evaluation excludes the images that a model is trained on, regardless of their file names."""

import json
import shutil

import pytest

from captionry import CaptionryError
from captionry.bundle import Bundle
from captionry.features.store import FeatureStore
from captionry.pipeline.runner import StageRunner
from captionry.recipe import load_recipe
from captionry.storage.paths import Location
from captionry.training.distributed import DistributedContext
from captionry.utils.events import LogEvent, ignore_event
from captionry_jobs.evaluate import evaluate
from captionry_jobs.run import Run
from support.factories import CPU

TRAINED_IMAGE_COUNT = 12  # images 0 to 11 of the fixture's 20


def write_renamed_copy(trained_runs, directory, splits):
    """Copy the images under other names. `splits` maps each split to its image indices."""
    (directory / "renamed").mkdir()
    rows = ["image,caption,split"]
    for split, indices in splits.items():
        for index in indices:
            name = f"renamed/{split}-{index}.jpg"
            shutil.copy(trained_runs.data / "Flicker8k_Dataset" / f"{index}.jpg", directory / name)
            rows.append(f"{name},a dog number {index},{split}")
    (directory / "captions.csv").write_text("\n".join(rows))
    return directory / "captions.csv"


@pytest.fixture
def store(trained_runs, tmp_path_factory):
    return shutil.copytree(trained_runs.store, tmp_path_factory.mktemp("copy") / "store")


def evaluate_split(data, model, store, split="test"):
    """Return the names of the scored images, and the log messages."""
    events = []
    output = store.parent / "predictions.json"
    evaluate(data, model, split=split, output=output, overwrite=True, meteor=False, store=store, progress=events.append)
    names = [row["image_id"] for row in json.loads(output.read_text())]
    return names, [event.text for event in events if isinstance(event, LogEvent)]


def test_evaluate_excludes_renamed_training_images(trained_runs, store, tmp_path):
    data = write_renamed_copy(trained_runs, tmp_path, {"train": [0], "val": [1, 2], "test": [3, 4, 5, 16, 17]})
    names, messages = evaluate_split(data, trained_runs.new, store)
    assert names == ["renamed/test-16.jpg", "renamed/test-17.jpg"]
    assert any("Excluded 3 of the 5 images" in message for message in messages)
    assert evaluate_split(data, [trained_runs.old, trained_runs.new], store, "all")[0] == names
    assert evaluate_split(data, trained_runs.new, store, "train")[0] == ["renamed/train-0.jpg"]
    with pytest.raises(CaptionryError, match="trained on every image of split 'val'"):
        evaluate_split(data, trained_runs.new, store, "val")


def test_evaluate_reports_bundle_without_record(trained_runs, store, tmp_path):
    model = shutil.copytree(trained_runs.new / "model", tmp_path / "model")
    manifest = json.loads((model / "bundle.json").read_text())
    del manifest["training_images"]
    (model / "bundle.json").write_text(json.dumps(manifest))
    (model / "training-images.bin").unlink()
    names, messages = evaluate_split(trained_runs.data, model, store, "all")
    assert len(names) == 20
    assert any(message.startswith(f"Cannot check whether {model} is trained on") for message in messages)


def test_truncated_record_is_rejected(trained_runs, tmp_path):
    model = shutil.copytree(trained_runs.new / "model", tmp_path / "model")
    record = model / "training-images.bin"
    assert record.stat().st_size == 8 * TRAINED_IMAGE_COUNT
    record.write_bytes(record.read_bytes()[:-8])
    with pytest.raises(CaptionryError, match="has 11 hashes; expected 12"):
        Bundle.load(model)


def test_fine_tuning_excludes_and_inherits_training_images(trained_runs, store, tmp_path):
    data = write_renamed_copy(trained_runs, tmp_path, {"train": [12, 13], "val": [0, 14], "test": [1, 13, 15]})
    recipe = load_recipe(overrides={"init": str(trained_runs.new), "gan.epochs": 0, "mle.epochs": 1})
    job = Run.prepare(data, None, recipe, store, ignore_event)
    assert list(job.dataset.split("val").iterate_column("image")) == ["renamed/val-14.jpg"]
    assert list(job.dataset.split("test").iterate_column("image")) == ["renamed/test-15.jpg"]

    plan = job.build_plan(FeatureStore(job.store, job.encoder).read_index())
    StageRunner(plan, DistributedContext(CPU)).run()
    plan.build_bundle(job.encoder, {}).save(Location.from_uri(tmp_path / "tuned"))
    names, _ = evaluate_split(trained_runs.data, tmp_path / "tuned", store, "all")
    assert names == [f"{index}.jpg" for index in range(14, 20)]
