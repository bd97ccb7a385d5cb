"""`run --init` on a few corrected captions, with default settings."""

import pytest
import yaml

from captionry import Captioner, CaptionryError
from captionry.features.store import FeatureStore
from captionry.pipeline.preparation import prepare_training_data
from captionry.pipeline.runner import StageRunner
from captionry.recipe import load_recipe
from captionry.report.formatting import describe_selection
from captionry.storage.paths import Location
from captionry.training.distributed import DistributedContext
from captionry.utils.events import ignore_event
from captionry_jobs.evaluate import evaluate
from captionry_jobs.extract import EncodeShard
from captionry_jobs.run import Run, run
from support.factories import CPU, build_noise_image


def write_corrections(directory, image_count):
    directory.mkdir()
    for index in range(image_count):
        build_noise_image(seed=1000 + index).save(directory / f"{index}.jpg")
        (directory / f"{index}.txt").write_text(f"a dog number {index % 7}")
    return directory


def test_run_trains_on_every_image_and_scores_the_starting_model(trained_runs, tmp_path):
    data = write_corrections(tmp_path / "data", 10)
    recipe = load_recipe(overrides={"init": str(trained_runs.new), "evaluation.meteor": False})
    store = tmp_path / "store"
    job = Run.prepare(data, None, recipe, store, ignore_event)
    features = FeatureStore(job.store, job.encoder)
    encode_shard = EncodeShard(features, job.dataset.image_root)
    encode_shard.start()
    encode_shard(list(job.dataset.examples), lambda count: None)
    StageRunner(job.build_plan(features.read_index()), DistributedContext(CPU)).run()

    report = run(data, tmp_path / "run", recipe=recipe, store=store)
    assert report["data"]["splits"]["train"]["images"] == 10
    assert list(report["phases"]) == ["mle"]
    assert report["phases"]["mle"]["history"][-1]["step"] == 60
    assert list(report["scores"]) == ["val"]
    assert report["confidence"] is None
    assert "No image was held out" in describe_selection(report)
    assert "Starting model, beam" in (tmp_path / "run" / "report.html").read_text()
    initial_captions = Location.from_uri(tmp_path / "run" / "predictions" / "val-init-beam.json").read_json()
    expected = Captioner.load(trained_runs.new).caption(sorted(data.glob("*.jpg")))
    assert [row["caption"] for row in initial_captions] == expected

    stored_recipe = load_recipe(tmp_path / "run" / "model" / "recipe.yaml")
    assert Run.prepare(data, None, stored_recipe, store, ignore_event).compute_key() == job.compute_key()
    with pytest.raises(CaptionryError, match="holdout_share is 0"):
        evaluate(data, tmp_path / "run", split="val", store=store)


def test_settings_follow_data_size_unless_they_are_set(trained_runs, tmp_path):
    def prepare_data(data, overrides, is_search=False):
        return prepare_training_data(
            data, load_recipe(overrides=overrides), None, Location.from_uri(tmp_path), is_search
        )

    init = {"init": str(trained_runs.new)}
    small_data = write_corrections(tmp_path / "small", 20)
    large_data = write_corrections(tmp_path / "large", 250)

    recipe, dataset = prepare_data(large_data, init)
    assert (recipe.mle.epochs, recipe.mle.distillation_weight, recipe.gan.epochs) == (10, 0.3, 6)
    assert len(dataset.split("train")) == 200
    recipe, _ = prepare_data(small_data, init | {"mle.epochs": 3})
    assert (recipe.mle.epochs, recipe.mle.distillation_weight, recipe.gan.epochs) == (3, 2.5, 0)
    for recipe, dataset in (
        prepare_data(small_data, init, is_search=True),
        prepare_data(small_data, init | {"data.holdout_share": 0.1}),
    ):
        assert (recipe.mle.epochs, len(dataset.split("train"))) == (60, 16)

    assert prepare_data(small_data, {})[0] == load_recipe()
    recipe_values = load_recipe(overrides=init).model_dump()
    del recipe_values["mle"]["distillation_weight"]  # as in a bundle's recipe
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe_values))
    stored_recipe = load_recipe(tmp_path / "recipe.yaml")
    assert prepare_training_data(small_data, stored_recipe, None, Location.from_uri(tmp_path))[0] == stored_recipe

    recipe, dataset = prepare_data(large_data, {"data.holdout_share": 0, "validation.max_images": 100})
    assert [len(dataset.split(split)) for split in ("train", "val", "test")] == [250, 84, 0]
    assert not recipe.evaluation.test
