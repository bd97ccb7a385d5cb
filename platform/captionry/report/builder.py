"""Scoring the predictions of a finished plan, and assembling its `Report`."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from captionry import __version__
from captionry.data import Dataset, ExampleTable
from captionry.encoders.spec import EncoderSpec
from captionry.metrics.bootstrap import run_paired_test
from captionry.metrics.coco import compute_all_scores
from captionry.metrics.evaluator import CaptionEvaluator, Retrieve, TrainingCaptions
from captionry.metrics.frequencies import is_small_split, sample_training_references
from captionry.metrics.image_statistics import PerImageStatistics
from captionry.metrics.results_files import write_results
from captionry.pipeline.plan import Prediction, TrainingPlan, get_best_metrics
from captionry.report import gallery
from captionry.report.schema import (
    FORMAT_VERSION,
    CaptionDetails,
    GalleryExample,
    MemberSummary,
    Report,
    Scores,
    SelectedModel,
    SplitDetails,
)
from captionry.storage.cache_keys import compute_cache_key
from captionry.storage.paths import Location

logger = logging.getLogger(__name__)


class _ScoredPrediction(NamedTuple):
    prediction: Prediction
    captions: list[str]
    statistics: PerImageStatistics
    scores: Scores


def build_report(
    plan: TrainingPlan,
    dataset: Dataset,
    encoder: EncoderSpec,
    predictions_directory: Location,
    retrievals: Mapping[str, Retrieve] | None = None,
) -> Report:
    """Write the predictions of a finished `plan` to `predictions_directory`, and score them.

    `retrievals` maps a split to the function that computes its retrieval metrics.
    """
    captions_by_prediction = _write_predictions(plan, dataset, predictions_directory)
    logger.info("Scoring")
    training_references = sample_training_references(dataset.split("train"), [])
    evaluators = _build_evaluators(plan, dataset, retrievals or {}, training_references)
    results = _score_predictions(captions_by_prediction, evaluators, plan.recipe.evaluation.meteor)

    scores: dict[str, Scores] = {}
    details: dict[str, SplitDetails] = {}
    validation: dict[str, dict[str, Scores]] = {}
    validation_details: dict[str, CaptionDetails] = {}
    validation_results: dict[str, _ScoredPrediction] = {}  # by phase, with the recipe's decoding
    for result in results:
        prediction = result.prediction
        if prediction.split == "val":
            validation.setdefault(prediction.phase, {})[prediction.decoding.method] = result.scores
        if prediction.decoding != plan.recipe.decoding:
            continue
        evaluator = evaluators[prediction.split]
        caption_details = evaluator.compute_details(result.captions, result.statistics)
        if prediction.split == "val":
            validation_details[prediction.phase] = CaptionDetails.model_validate(caption_details)
            validation_results[prediction.phase] = result
        if prediction.is_final:
            scores[prediction.split] = result.scores
            references_key = _hash_references(dataset.split(prediction.split), training_references)
            split_details = {"human": evaluator.evaluate_human_baseline(), "references": references_key}
            details[prediction.split] = SplitDetails.model_validate(caption_details | split_details)

    selected_phase = next(result.prediction.phase for result in results if result.prediction.is_final)
    members = [_summarize_member(member) for member in plan.members]
    confidence_stage = plan.get_confidence_stage()
    return Report.model_validate(
        {
            "format_version": FORMAT_VERSION,
            "captionry": __version__,
            "selected": SelectedModel(phase=selected_phase, epoch=members[0].epoch if len(members) == 1 else None),
            "members": members,
            "scores": scores,
            "details": details,
            "validation": validation,
            "validation_details": validation_details,
            "gan_effect": _test_gan_effect(validation_results),
            "confidence": confidence_stage.read_result() if confidence_stage else None,
            "phases": {phase: stage.read_result() for phase, stage in plan.phases.items()},
            "guidance": {name: stage.read_result() for name, stage in plan.auxiliary_stages.items()},
            "vocabulary": plan.text_resources.lexicon.summary,
            "encoder": encoder.model_dump(mode="json"),
            "recipe": plan.recipe.model_dump(),
            "examples": _build_examples(dataset, validation_results, selected_phase),
            "data": dataset.summarize(),
        }
    )


def select_gallery_captions(plan: TrainingPlan, dataset: Dataset) -> dict[int, str]:
    """Return the selected model's captions of the images that the report will show, by validation index."""
    prediction = next(item for item in plan.list_predictions() if item.is_final and item.split == "val")
    captions = prediction.stage.read_result()["captions"]
    references = [example.captions for example in dataset.split("val")]
    statistics = PerImageStatistics(captions, references, sample_training_references(dataset.split("train"), []))
    groups = gallery.select_examples(statistics.cider)
    return {index: captions[index] for indices in groups.values() for index in indices}


def _write_predictions(plan: TrainingPlan, dataset: Dataset, directory: Location) -> list[tuple[Prediction, list[str]]]:
    """Write one results file for each prediction of `plan`, and return the predictions with their captions."""
    captions_by_prediction = []
    for prediction in plan.list_predictions():
        captions = prediction.stage.read_result()["captions"]
        suffix = "" if prediction.is_final else f"-{prediction.phase}-{prediction.decoding.method}"
        write_results(directory / f"{prediction.split}{suffix}.json", dataset.split(prediction.split), captions)
        captions_by_prediction.append((prediction, captions))
    return captions_by_prediction


def _build_evaluators(
    plan: TrainingPlan, dataset: Dataset, retrievals: Mapping[str, Retrieve], training_references: Sequence[list[str]]
) -> dict[str, CaptionEvaluator]:
    training_captions = TrainingCaptions(dataset.split("train"))
    return {
        split: CaptionEvaluator(dataset.split(split), training_captions, retrievals.get(split), training_references)
        for split in plan.splits
        if split != "train"
    }


def _score_predictions(
    captions_by_prediction: list[tuple[Prediction, list[str]]],
    evaluators: dict[str, CaptionEvaluator],
    use_meteor: bool,
) -> list[_ScoredPrediction]:
    def score_prediction(prediction: Prediction, captions: list[str]) -> _ScoredPrediction:
        statistics = evaluators[prediction.split].compute_statistics(captions)
        scores = compute_all_scores(statistics, meteor=prediction.is_final and use_meteor)
        return _ScoredPrediction(prediction, captions, statistics, scores)

    # Threads help because METEOR spends its time waiting for Java to start.
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(score_prediction, *pair) for pair in captions_by_prediction]
        return [future.result() for future in futures]


def _hash_references(examples: ExampleTable, training_references: Sequence[list[str]]) -> str:
    key = compute_cache_key([(example.image, example.captions) for example in examples])
    if is_small_split(len(examples)):
        # The CIDEr of a small split also depends on the training references.
        return compute_cache_key(key, training_references)
    return key


def _test_gan_effect(validation_results: dict[str, _ScoredPrediction]) -> dict[str, Any] | None:
    if "gan" not in validation_results:
        return None
    return run_paired_test(validation_results["mle"].statistics, validation_results["gan"].statistics)


def _summarize_member(member: TrainingPlan) -> MemberSummary:
    phase = member.get_selected_phase()
    return MemberSummary(
        seed=member.recipe.seed,
        phase=phase,
        epoch=member.phases[phase].read_result()["best_epoch"],
        CIDEr=get_best_metrics(member.phases[phase])["CIDEr"],
        uses_training_frequencies=member.uses_training_frequencies,
        seconds=sum(stage.read_result()["seconds"] for stage in member.phases.values()),
    )


def _build_examples(
    dataset: Dataset, validation_results: dict[str, _ScoredPrediction], selected_phase: str
) -> list[GalleryExample]:
    examples = dataset.split("val")
    cider = validation_results[selected_phase].statistics.cider
    return [
        GalleryExample(
            group=group,
            image=examples[index].image,
            CIDEr=float(cider[index]),
            captions={phase: result.captions[index] for phase, result in validation_results.items()},
            references=examples[index].captions,
        )
        for group, indices in gallery.select_examples(cider).items()
        for index in indices
    ]
