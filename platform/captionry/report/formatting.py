"""The text that report.html and the command line share.

Functions marked `validate_call` also accept the plain dict that `run` and `tune` return.
"""

from typing import Any

from pydantic import validate_call

from captionry.metrics.caption_statistics import LABELS
from captionry.metrics.frequencies import describe_small_split, get_sample_indices, is_small_split
from captionry.recipe.phases import PHASES
from captionry.report.schema import PairedTest, Report, SearchSummary
from captionry.utils.formatting import format_count

# These models appear in a report under a phase's key, although no phase trains them.
_MODEL_TITLES = {"init": "Starting model", "ensemble": "Ensemble"}
_SIGNIFICANCE_LEVEL = 0.05
_TRIAL_TABLE_METRICS = ("CIDEr", "Bleu_4", "words_used", "distinct_3")


def get_phase_title(name: str) -> str:
    """Return the title of a phase. A stored report may name a phase that is not registered; its title is its name."""
    if name in PHASES:
        return PHASES[name].title
    return _MODEL_TITLES.get(name, name)


def format_metric(name: str, value: float | None) -> str:
    """Format a caption statistic in its unit, and any other metric x100."""
    if value is None:
        return "-"
    if name in LABELS:
        return format(value, LABELS[name][1])
    return f"{100 * value:.1f}"


def format_setting(value: Any) -> str:
    return "-" if value is None else str(value)


def describe_paired_test(metric: str, result: PairedTest) -> str:
    low, high = result.interval
    verdict = "more than" if result.p < _SIGNIFICANCE_LEVEL else "no more than"
    return (
        f"{metric} changes by {100 * result.difference:+.1f} (95% interval {100 * low:+.1f} to {100 * high:+.1f}, "
        f"p = {result.p:.2g}): {verdict} the choice of images would explain."
    )


@validate_call
def describe_selection(report: Report) -> str:
    """Describe which model was selected and why, and how a small split limits that selection and its scores."""
    return " ".join([_describe_model(report), *_describe_initial_model(report), *_describe_small_splits(report)])


def _describe_model(report: Report) -> str:
    if len(report.members) > 1:
        member_scores = ", ".join(format_metric("CIDEr", member.CIDEr) for member in report.members)
        return (
            f"The model is an ensemble of {len(report.members)} generators, whose individual validation CIDEr is "
            f"{member_scores}. Phases, curves and attention are those of the first."
        )
    selected = report.selected
    subject = f"The model is epoch {selected.epoch:.4g} of the {get_phase_title(selected.phase)} phase"
    # Exactly the phases that train a generator have validation captions.
    histories = [result.history for name, result in report.phases.items() if name in report.validation]
    scores = [row.val["CIDEr"] for history in histories for row in history]
    if max(scores) == 0:
        return f"{subject}. Validation CIDEr was 0 at every epoch, so nothing shows that it has learned to caption."
    if len(scores) > 1 and min(scores) == max(scores):
        return f"{subject}. Validation CIDEr was the same at every epoch, so it could not rank them."
    if report.data.validates_on_train or is_small_split(report.data.splits["val"].images):
        return f"{subject}, selected by validation CIDEr."
    phases = list(report.phases)
    later_phases = [name for name in phases[phases.index(selected.phase) + 1 :] if name in report.validation]
    sentences = [f"The {get_phase_title(name)} phase did not beat it on validation." for name in later_phases]
    return " ".join([f"{subject}, the best by validation CIDEr.", *sentences])


def _describe_initial_model(report: Report) -> list[str]:
    if "init" not in report.validation:
        return []
    (initial_scores,) = report.validation["init"].values()
    initial_cider = format_metric("CIDEr", initial_scores["CIDEr"])
    final_cider = format_metric("CIDEr", report.scores["val"]["CIDEr"])
    return [f"Its validation CIDEr is {final_cider}, and that of the starting model {initial_cider}."]


def _describe_small_splits(report: Report) -> list[str]:
    image_counts = {split: counts.images for split, counts in report.data.splits.items()}
    sentences = []
    if report.data.validates_on_train:
        sentences.append(
            "No image was held out: the validation scores are those of training images, and say nothing of others."
        )
    elif is_small_split(image_counts["val"]):
        sentences.append(
            f"It was trained on {format_count(image_counts['train'], 'image')} and validated on {image_counts['val']}, "
            "too few to determine whether it is useful. Add validation images before relying on it."
        )
        if not all(member.uses_training_frequencies for member in report.members):
            sentences.append("Its stored phases selected their epochs with document frequencies of the val split.")
    sample_size = len(get_sample_indices(image_counts["train"]))
    splits_by_note: dict[str, list[str]] = {}
    for split in report.scores:
        if is_small_split(image_counts[split]):
            splits_by_note.setdefault(describe_small_split(image_counts[split], sample_size), []).append(split)
    return sentences + [f"On {' and '.join(splits)}, {note}" for note, splits in splits_by_note.items()]


@validate_call
def describe_search(search: SearchSummary) -> str:
    """Describe the selected trial, how it compares with the unchanged recipe, and the cost of the search."""
    objective = search.objective
    baseline = search.trials[0]
    best = search.trials[search.best]
    if best is baseline:
        comparison = "It has the recipe's settings."
    elif baseline.state == "finished":
        comparison = f"The recipe's settings reach {format_metric(objective, baseline.metrics.get(objective))}."
    else:
        comparison = "The recipe's settings did not finish."
    caveats = _list_ranking_caveats(search)
    verdict = "is selected out of" if caveats else "is the best of"
    best_value = format_metric(objective, best.metrics.get(objective))
    phase_counts = ", ".join(f"{get_phase_title(phase)} {count}" for phase, count in search.times_trained.items())
    sentences = [
        f"Trial {best.number} {verdict} {len(search.trials)}, with a validation {objective} of {best_value}.",
        comparison,
        *caveats,
        f"Phases trained: {phase_counts or 'none'}.",
        f"Training and validation took {search.training_seconds / 60:.1f} of the search's "
        f"{search.seconds / 60:.1f} minutes.",
    ]
    return " ".join(sentences)


def _list_ranking_caveats(search: SearchSummary) -> list[str]:
    """Return the reasons why the selected trial cannot be called the best."""
    values = [trial.metrics.get(search.objective) for trial in search.trials if trial.state == "finished"]
    caveats = []
    if len(values) > 1 and len(set(values)) == 1:
        caveats.append(f"All finished trials have the same {search.objective}.")
    if search.small_split_images:
        corpus = "the val and training references" if search.uses_training_frequencies else "the val references"
        caveats.append(
            f"A validation split of {format_count(search.small_split_images, 'image')} is too small to rank trials "
            f"reliably. The trials' CIDEr counts document frequencies over {corpus}."
        )
    return caveats


@validate_call
def build_trial_rows(search: SearchSummary) -> list[list[str]]:
    """Return a header row, followed by one row for each trial."""
    setting_keys = list(search.trials[0].settings)
    metric_names = list(dict.fromkeys([search.objective, *_TRIAL_TABLE_METRICS]))
    metric_labels = [LABELS[name][0] if name in LABELS else name for name in metric_names]
    selected_label = "selected" if _list_ranking_caveats(search) else "best"
    rows = [["Trial", "State", *setting_keys, "Epochs", *metric_labels]]
    for trial in search.trials:
        rows.append(
            [
                str(trial.number),
                selected_label if trial.number == search.best else trial.state,
                *(format_setting(trial.settings[key]) for key in setting_keys),
                f"{trial.curve[-1][0]:.4g}" if trial.curve else "-",
                *(format_metric(name, trial.metrics.get(name)) for name in metric_names),
            ]
        )
    return rows
