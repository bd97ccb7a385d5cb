"""CIDEr, and the selection of epoch and trial, on splits that are too small to estimate document frequencies."""

import json
import logging
import shutil

import pytest
from pycocoevalcap.cider.cider import Cider

from captionry.data import Example
from captionry.metrics.frequencies import sample_training_references
from captionry.metrics.image_statistics import PerImageStatistics
from captionry.pipeline import plan as plan_module
from captionry.pipeline.plan import get_best_metrics
from captionry.pipeline.runner import StageRunner
from captionry.report.formatting import build_trial_rows, describe_search, describe_selection
from captionry.report.page import render_page
from captionry.search.state import SearchState, Trial
from captionry.training.distributed import DistributedContext
from captionry_jobs.score import compare, score
from captionry_jobs.search.trial import TrialScorer
from support.factories import CPU, build_toy_data, build_toy_plan, build_toy_report, edit_split

OVERRIDES = {"mle.epochs": 8, "gan.epochs": 0}
KITE = "a red kite over a field"
TRAINING = [[f"a {animal} runs over a field"] for animal in ("dog", "cat", "horse", "fox")]


def limit_split(dataset, split, image_count):
    """Move all but the first `image_count` images of `split` out of every split."""
    kept = {example.image for example in dataset.split(split)[:image_count]}
    return edit_split(
        dataset, split, lambda example: example if example.image in kept else example._replace(split=None)
    )


def build_plan(directory, val_count, overrides=None):
    return build_toy_plan(
        directory, OVERRIDES | (overrides or {}), lambda dataset: limit_split(dataset, "val", val_count)
    )


def build_first_release_plan(directory, val_count, monkeypatch):
    """The first release treated no split as small."""
    with monkeypatch.context() as patch:
        patch.setattr(plan_module, "is_small_split", lambda image_count: False)
        return build_plan(directory, val_count)


def write_inputs(directory, training, **captions):
    rows = [{"image": "kite.jpg", "caption": KITE, "split": "test"}]
    rows += [{"image": f"{index}.jpg", "caption": texts, "split": "train"} for index, texts in enumerate(training)]
    rows += [{"image": "val.jpg", "caption": "a boat", "split": "val"}] if training else []
    (directory / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, caption in captions.items():
        (directory / name).write_text(json.dumps([{"image_id": "kite.jpg", "caption": caption}]))
    return directory / "data.jsonl"


@pytest.mark.parametrize(("training", "split"), [([], "all"), (TRAINING, "test")])
def test_perfect_caption_of_one_image_gets_maximum_cider(tmp_path, caplog, training, split):
    caplog.set_level(logging.INFO, "captionry")
    data = write_inputs(tmp_path, training, perfect=KITE)
    scores = score(tmp_path / "perfect", data, split=split, meteor=False)
    assert scores["CIDEr"] == pytest.approx(10)
    (note,) = [message for message in caplog.messages if "document frequencies" in message]
    assert ("4 training images" if training else "no other training references") in note


def test_compare_on_one_image_weights_rare_words_above_common_words(tmp_path):
    data = write_inputs(tmp_path, TRAINING, common="the blue bird over a field", rare="a red kite in the sky")
    result = compare(tmp_path / "common", tmp_path / "rare", data, split="test")["CIDEr"]
    assert result["second"] > 2 * result["first"] > 0


@pytest.mark.parametrize("image_count", [9, 10])
def test_cider_equals_pycocoevalcap_from_ten_images(image_count):
    references = [[f"a dog with {index} balls runs over a field"] for index in range(image_count)]
    statistics = PerImageStatistics(
        [f"a dog with {index} sticks" for index in range(image_count)], references, TRAINING
    )
    expected = Cider().compute_score(statistics.ground_truth, statistics.results)[1]
    assert (statistics.cider.tolist() == expected.tolist()) == (image_count == 10)


def test_training_sample_is_bounded_and_excludes_scored_images():
    training = [Example(f"{index}.jpg", index, [str(index)]) for index in range(2500)]
    sample = sample_training_references(training, training[:1])
    assert sample == [[str(index)] for index in range(3, 2500, 3)]


@pytest.mark.parametrize("vocabulary", ["words", "subwords"])
def test_one_validation_image_selects_a_trained_epoch(tmp_path, vocabulary):
    plan = build_plan(tmp_path, 1, {"text.vocabulary": vocabulary})
    StageRunner(plan, DistributedContext(CPU)).run()
    stage = plan.phases["mle"]
    history = [row["val"]["CIDEr"] for row in stage.read_result()["history"]]
    assert max(history) > history[0]
    assert stage.read_result()["best_epoch"] == len(history) - history[::-1].index(max(history))

    dataset = limit_split(build_toy_data(plan.store)[0], "val", 1)
    report, _ = build_toy_report(plan, tmp_path, dataset)
    assert report["scores"]["val"]["CIDEr"] == pytest.approx(max(history), rel=1e-4)
    trial_metrics = TrialScorer(dataset, "CIDEr", None, use_training_frequencies=True)(
        stage.read_captions(), get_best_metrics(stage)
    )
    assert trial_metrics["CIDEr"] == report["scores"]["val"]["CIDEr"]
    summary = describe_selection(report)
    assert "best" not in summary
    assert "validated on 1, too few" in summary
    assert "references of 50 training images" in summary
    assert "references of 50 training images" in render_page(report, {})


@pytest.mark.parametrize("stored_file", ["result.json", "checkpoint.pt"])
@pytest.mark.parametrize(("val_count", "is_kept"), [(1, False), (3, True)])
def test_first_release_stage_is_kept_unless_its_cider_was_always_zero(
    tmp_path, monkeypatch, stored_file, val_count, is_kept
):
    old_stage = build_first_release_plan(tmp_path, val_count, monkeypatch).phases["mle"]
    (old_stage.directory / stored_file).write_bytes(b"{}")
    plan = build_plan(tmp_path, val_count)
    assert (plan.phases["mle"] == old_stage) == is_kept
    assert plan.uses_training_frequencies != is_kept
    shutil.rmtree(old_stage.directory.path)
    assert build_plan(tmp_path, val_count).phases["mle"] != old_stage


def build_search_state(*values):
    trials = [
        Trial(number=number, settings={"gan.lambda": number}, state="finished", figures={"CIDEr": value})
        for number, value in enumerate(values)
    ]
    return SearchState(key="key", objective="CIDEr", sign=1, trials=trials)


@pytest.mark.parametrize(
    ("references", "is_kept"), [([[KITE]], False), ([[KITE], [KITE.upper()]], False), (TRAINING, True)]
)
def test_first_release_trials_are_kept_unless_their_cider_was_always_zero(references, is_kept):
    search_state = build_search_state(0.0, 0.0)
    search_state.set_validation_split(references)
    assert [trial.settings for trial in search_state.trials] == [{"gan.lambda": 0}, {"gan.lambda": 1}]
    assert [trial.is_open for trial in search_state.trials] == [not is_kept] * 2
    assert search_state.uses_training_frequencies != is_kept


def test_search_on_one_image_resumes_and_calls_no_trial_best():
    search_state = build_search_state()
    search_state.set_validation_split([[KITE]])
    search_state.trials = build_search_state(1.0, 2.0).trials
    resumed = SearchState.model_validate(search_state.model_dump())
    resumed.set_validation_split([[KITE]])
    assert resumed == search_state
    assert "Trial 1 is selected" in describe_search(resumed.summarize())
    assert "val and training references" in describe_search(resumed.summarize())
    assert build_trial_rows(resumed.summarize())[2][1] == "selected"


def test_tied_trials_are_reported_as_tied():
    assert "same CIDEr" in describe_search(build_search_state(1.0, 1.0).summarize())
    assert "Trial 1 is the best" in describe_search(build_search_state(1.0, 2.0).summarize())
