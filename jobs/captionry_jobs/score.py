"""Scoring results files, and testing one against another. These jobs need neither images nor Ray."""

import logging
from typing import Any, NamedTuple

from captionry.config.sections import DataSettings
from captionry.data import Dataset, Example, ExampleTable, read_captions
from captionry.metrics.bootstrap import run_paired_test
from captionry.metrics.caption_statistics import compute_sentence_bleu
from captionry.metrics.coco import compute_all_scores
from captionry.metrics.evaluator import CaptionEvaluator, Retrieve, TrainingCaptions
from captionry.metrics.frequencies import select_training_references
from captionry.metrics.image_statistics import PerImageStatistics
from captionry.metrics.results_files import match_results, read_entries, read_results
from captionry.report.runs import read_report
from captionry.report.schema import Report
from captionry.storage.paths import Location, PathLike
from captionry.storage.transaction import read_committed
from captionry.utils.errors import CaptionryError
from captionry.utils.events import Progress, ignore_event, with_log_forwarding
from captionry.utils.formatting import format_count

logger = logging.getLogger(__name__)


class _Predictions(NamedTuple):
    file: Location
    entries: list[tuple[str, str]]
    report: Report | None  # None if the source is a results file


@with_log_forwarding
def score(
    results: PathLike,
    data: PathLike,
    *,
    split: str = "test",
    settings: DataSettings | None = None,
    images: PathLike | None = None,
    partial: bool = False,
    meteor: bool = True,
    details: bool = False,
    smoothing: int | None = None,
    progress: Progress = ignore_event,
) -> dict[str, Any]:
    """Score the results file `results` against the references of `split` in `data`.

    `settings` determines how `data` is read and how missing splits are generated. `images` affects only such splits.
    """
    dataset = _read_references(data, images, split, settings or DataSettings())
    pairs = read_results(Location.from_uri(results), dataset.split(split), partial=partial)
    logger.info(f"Scoring {format_count(len(pairs), 'caption')}")
    return score_captions(pairs, dataset.split("train"), details, meteor, smoothing)


def score_captions(
    pairs: list[tuple[Example, str]],
    training: ExampleTable,
    details: bool,
    meteor: bool,
    smoothing: int | None,
    retrieve: Retrieve | None = None,
) -> dict[str, Any]:
    """Return the scores by metric name. `details` adds the keys "intervals", "qualities" and "human"."""
    examples = [example for example, _ in pairs]
    captions = [caption for _, caption in pairs]
    references = [example.captions for example in examples]
    training_references = select_training_references(training, examples)
    statistics = PerImageStatistics(captions, references, training_references)
    scores: dict[str, Any] = compute_all_scores(statistics, meteor=meteor)
    if smoothing is not None:
        scores["Sentence_Bleu_4"] = compute_sentence_bleu(captions, references, smoothing)
    if details:
        evaluator = CaptionEvaluator(examples, TrainingCaptions(training), retrieve, training_references)
        scores |= evaluator.compute_details(captions, statistics) | {"human": evaluator.evaluate_human_baseline()}
    return scores


@with_log_forwarding
def compare(
    first: PathLike,
    second: PathLike,
    data: PathLike,
    *,
    split: str = "val",
    settings: DataSettings | None = None,
    images: PathLike | None = None,
    partial: bool = False,
    progress: Progress = ignore_event,
) -> dict[str, Any]:
    """Return a paired test for each metric. `first` and `second` are run directories or results files.

    Missing splits are generated from `settings`, or else from the data settings of the first run.
    """
    sources = [_read_predictions(Location.from_uri(source), split) for source in (first, second)]
    reports = [source.report for source in sources if source.report]
    if reports and not settings:
        settings = DataSettings.parse(reports[0].recipe["data"], "The run's recipe")
    dataset = _read_references(data, images, split, settings or DataSettings())
    skipped_images = {skipped.image for report in reports for skipped in report.data.skipped}
    examples = dataset.split(split)
    captions_by_source = []
    for source in sources:
        pairs = match_results(source.file, source.entries, examples, partial=partial, optional=skipped_images)
        captions_by_source.append({example.image: caption for example, caption in pairs})
    common_examples = [
        example for example in examples if all(example.image in captions for captions in captions_by_source)
    ]
    if not common_examples:
        raise CaptionryError(f"{first} and {second} have no image of the {split} split in common.")
    logger.info(f"Comparing on {format_count(len(common_examples), 'image')} of the {split} split")
    references = [example.captions for example in common_examples]
    training_references = select_training_references(dataset.split("train"), common_examples)
    statistics = [
        PerImageStatistics([captions[example.image] for example in common_examples], references, training_references)
        for captions in captions_by_source
    ]
    return run_paired_test(*statistics)


def _read_predictions(source: Location, split: str) -> _Predictions:
    """Read a results file; or a run's report and its predictions for `split`, both from the same commit."""
    if not source.is_directory():
        return _Predictions(source, read_entries(source), None)

    def read_run(results: Location) -> _Predictions:
        report = read_report(results)
        file = results / "predictions" / f"{split}.json"
        if not file.is_file():
            raise CaptionryError(
                f"{source} has no captions of the {split} split. Generate them with `captionry evaluate`."
            )
        return _Predictions(file, read_entries(file), report)

    return read_committed(source, read_run)


def _read_references(data: PathLike, images: PathLike | None, split: str, settings: DataSettings) -> Dataset:
    dataset = read_captions(data, settings, images)
    if split != "all":
        for note in dataset.notes:
            logger.info(note)
    return dataset
