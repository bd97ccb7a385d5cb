"""Runs that start from a trained model, with `init`."""

import io
import pickle
import shutil
from dataclasses import replace

import pytest
import torch

from captionry import CaptionryError
from captionry.data import ExampleTable
from captionry.pipeline.plan import TrainingPlan, get_best_metrics
from captionry.pipeline.runner import StageRunner
from captionry.pipeline.text_resources import TextResources
from captionry.recipe import load_recipe
from captionry.storage.paths import Location
from captionry.training.distributed import DistributedContext
from support.factories import CPU, SPEC, TINY, build_bundle, build_toy_data, build_toy_plan, train_plan

MODEL_VARIANTS = [{}, {"generator.kind": "rnn"}, {"text.vocabulary": "subwords"}]
MLE_ONLY = {"gan.epochs": 0, "mle.epochs": 12}
ONE_EPOCH = {"mle.epochs": 1}


def save_initial_bundle(directory, overrides):
    bundle = build_bundle(train_plan(directory / "store", MLE_ONLY | overrides))
    bundle.save(Location.from_uri(directory / "model"))
    return bundle


def save_with_changed_weights(bundle, directory):
    bundle.generator.requires_grad_(False).output_bias += 1
    bundle.save(Location.from_uri(directory / "model"))


def map_captions(dataset, transform):
    examples = (
        example._replace(captions=[transform(caption) for caption in example.captions]) for example in dataset.examples
    )
    return replace(dataset, examples=ExampleTable.from_rows(examples))


def add_new_word(dataset):
    return map_captions(dataset, lambda caption: caption.replace("dog", "quokka"))


def build_fine_tuning_plan(directory, overrides=None, edit_dataset=add_new_word):
    """The recipe sets no generator key, so it inherits all of them from the initial bundle."""
    base_overrides = {key: value for key, value in TINY.items() if not key.startswith("generator.")}
    recipe = load_recipe(overrides=base_overrides | {"init": str(directory / "model")} | (overrides or {}))
    store = Location.from_uri(directory / "store")
    dataset, index = build_toy_data(store)
    dataset = edit_dataset(dataset)
    return TrainingPlan(recipe, dataset, TextResources.build(recipe, dataset), index, store)


def create_runner(plan):
    return StageRunner(plan, DistributedContext(CPU))


@pytest.mark.parametrize("variant", MODEL_VARIANTS, ids=str)
def test_fine_tuning_copies_weights_and_learns_new_words_faster_than_from_scratch(tmp_path, variant):
    initial = save_initial_bundle(tmp_path, variant)
    plan = build_fine_tuning_plan(tmp_path, {"mle.epochs": 6, "gan.epochs": 1})
    assert plan.recipe.generator == initial.recipe.generator
    assert plan.vocabulary.words[: len(initial.vocabulary.words)] == initial.vocabulary.words
    assert plan.text_resources.lexicon.summary["new"] == len(plan.vocabulary) - len(initial.vocabulary) > 0
    state = create_runner(plan).build_objective("mle").model.state_dict()
    for name, expected in initial.generator.state_dict().items():
        assert torch.equal(state[name][: len(expected)], expected)

    scratch_plan = build_toy_plan(tmp_path / "store", variant | {"mle.epochs": 6, "gan.epochs": 0}, add_new_word)
    create_runner(plan).run()
    create_runner(scratch_plan).run()
    assert get_best_metrics(plan.phases["mle"])["CIDEr"] > get_best_metrics(scratch_plan.phases["mle"])["CIDEr"]
    assert any("quokka" in caption for caption in plan.phases["mle"].read_captions())


def test_stage_key_depends_on_initial_weights(tmp_path):
    initial = save_initial_bundle(tmp_path, ONE_EPOCH)
    original_stage = build_fine_tuning_plan(tmp_path).phases["mle"]
    shutil.copytree(tmp_path / "model", tmp_path / "copy")
    assert build_fine_tuning_plan(tmp_path, {"init": str(tmp_path / "copy")}).phases["mle"] == original_stage
    save_with_changed_weights(initial, tmp_path)
    assert build_fine_tuning_plan(tmp_path).phases["mle"] != original_stage


def test_pickled_plan_holds_no_model(tmp_path):
    pickled_types = set()

    class RecordingPickler(pickle.Pickler):
        def reducer_override(self, value):
            pickled_types.add(type(value))
            return NotImplemented

    initial = save_initial_bundle(tmp_path, ONE_EPOCH)
    buffer = io.BytesIO()
    RecordingPickler(buffer).dump(build_fine_tuning_plan(tmp_path, {"members": 2}))
    assert TrainingPlan in pickled_types
    assert not [cls for cls in pickled_types if issubclass(cls, torch.nn.Module | torch.Tensor)]

    embedding = create_runner(pickle.loads(buffer.getvalue())).build_objective("mle").model.embedding
    assert torch.equal(embedding[: len(initial.vocabulary)], initial.generator.embedding)


def test_workers_load_copy_of_initial_bundle(tmp_path):
    initial = save_initial_bundle(tmp_path, ONE_EPOCH)
    plan = build_fine_tuning_plan(tmp_path, {"members": 2})
    worker_plan = plan.copy_initial_checkpoint(Location.from_uri(tmp_path / "copy"))
    shutil.rmtree(tmp_path / "model")

    for member, original_member in zip(worker_plan.members, plan.members, strict=True):
        assert member.phases["mle"].key == original_member.phases["mle"].key
        embedding = create_runner(member).build_objective("mle").model.embedding
        assert torch.equal(embedding[: len(initial.vocabulary)], initial.generator.embedding)


def test_worker_rejects_changed_missing_or_damaged_initial_bundle(tmp_path):
    initial = save_initial_bundle(tmp_path, ONE_EPOCH)
    runner = create_runner(build_fine_tuning_plan(tmp_path))
    save_with_changed_weights(initial, tmp_path)
    with pytest.raises(CaptionryError, match="changed after the run was planned"):
        runner.run()

    shutil.rmtree(tmp_path / "model")
    with pytest.raises(CaptionryError, match="The init model cannot be loaded"):
        runner.run()

    mismatched_recipe = initial.recipe.with_overrides({"generator.width": 64}, "")
    replace(initial, recipe=mismatched_recipe).save(Location.from_uri(tmp_path / "model"))
    with pytest.raises(CaptionryError, match="damaged"):
        create_runner(build_fine_tuning_plan(tmp_path)).run()


def test_max_words_keeps_initial_vocabulary(tmp_path):
    initial = save_initial_bundle(tmp_path, ONE_EPOCH)
    assert build_fine_tuning_plan(tmp_path, {"text.max_words": 3}).vocabulary.words == initial.vocabulary.words


def test_incompatible_recipe_is_rejected(tmp_path):
    save_initial_bundle(tmp_path, ONE_EPOCH)
    for key, value in {"generator.heads": 2, "generator.kind": "rnn"}.items():
        with pytest.raises(CaptionryError, match=f"sets {key} to {value}"):
            build_fine_tuning_plan(tmp_path, {key: value})
    with pytest.raises(CaptionryError, match="both initialize the embeddings"):
        build_fine_tuning_plan(tmp_path, {"text.glove": "glove.txt"})
    checkpoint = build_fine_tuning_plan(tmp_path, {"generator.dropout": 0.3}).text_resources.initial_checkpoint
    checkpoint.validate_encoder(SPEC.with_directory(tmp_path))
    with pytest.raises(CaptionryError, match="other weights"):
        checkpoint.validate_encoder(SPEC.model_copy(update={"checksum": "1"}))


def test_word_model_initializes_subword_model(tmp_path):
    def capitalize_captions(dataset):
        return map_captions(dataset, lambda caption: f"{caption.title()} (USB-C).")

    initial = save_initial_bundle(tmp_path, {})
    overrides = {"text.vocabulary": "subwords", "text.max_length": 20, **MLE_ONLY}
    plan = build_fine_tuning_plan(tmp_path, overrides, capitalize_captions)
    embedding = create_runner(plan).build_objective("mle").model.embedding
    expected_row = initial.generator.embedding[initial.vocabulary.get_ids_by_token()["horse"]]
    for text in ("horse", "Horse"):
        (token,) = plan.vocabulary.split(text)
        assert torch.equal(embedding[plan.vocabulary.get_ids_by_token()[token]], expected_row)

    create_runner(plan).run()
    assert all(caption[0].isupper() and caption.endswith("(USB-C).") for caption in plan.phases["mle"].read_captions())
    initial_captions = train_plan(tmp_path / "store", MLE_ONLY).phases["mle"].read_captions()
    assert plan.list_predictions()[0].stage.read_result()["captions"] == initial_captions


def test_subword_model_cannot_initialize_word_model(tmp_path):
    save_initial_bundle(tmp_path, {"text.vocabulary": "subwords", **ONE_EPOCH})
    with pytest.raises(CaptionryError, match=r"sets text\.vocabulary to words"):
        build_fine_tuning_plan(tmp_path, {"text.vocabulary": "words"})


@pytest.mark.parametrize("kind", ["transformer", "rnn"])
def test_distillation_preserves_captions_of_other_images(tmp_path, kind):
    def keep_two_corrections(dataset):
        corrections = [example._replace(captions=["a quokka today"]) for example in dataset.split("train")[:2]]
        examples = [*corrections, *dataset.split("val"), *dataset.split("test")]
        return replace(dataset, examples=ExampleTable.from_rows(examples))

    save_initial_bundle(tmp_path, {"generator.kind": kind})
    cider_by_weight = {}
    for weight in (0, 5):
        overrides = {"gan.epochs": 0, "mle.epochs": 40, "validation.every_steps": 40, "mle.distillation_weight": weight}
        plan = build_fine_tuning_plan(tmp_path, overrides, keep_two_corrections)
        create_runner(plan).train(["mle"])
        cider_by_weight[weight] = get_best_metrics(plan.phases["mle"])["CIDEr"]
    assert cider_by_weight[5] > cider_by_weight[0] + 0.5


def test_text_guided_initial_model_is_rejected(tmp_path):
    save_initial_bundle(tmp_path, {"generator.kind": "text-guided", **ONE_EPOCH})
    with pytest.raises(CaptionryError, match="it is text-guided"):
        build_fine_tuning_plan(tmp_path)
