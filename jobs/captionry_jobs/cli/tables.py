"""Formatting the results of commands as plain-text tables."""

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

from captionry.metrics.caption_statistics import LABELS
from captionry.report.formatting import (
    build_trial_rows,
    describe_paired_test,
    describe_search,
    describe_selection,
    format_setting,
)
from captionry.report.runs import RunSummary
from captionry.report.schema import PairedTest, Report, Scores, SearchSummary
from captionry.utils.escaping import escape_control_characters
from captionry.utils.formatting import format_truncated_list

_MAX_SETTING_COLUMNS = 4
_MAX_LISTED_IMAGES = 3
_PRIORITY_SETTINGS = ("encoder.name", "generator.kind", "generator.image", "gan.lambda")
_CROSS_SPLIT_LABELS = {"identical": "Sets of identical images", "group": "Groups"}


def format_table(rows: Sequence[Sequence[str]], left_columns: int = 1) -> str:
    """Align the first `left_columns` columns to the left, and the others to the right."""
    rows = [list(map(escape_control_characters, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [
            cell.ljust(widths[index]) if index < left_columns else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        ]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def format_score_table(scores_by_label: Mapping[str, Scores]) -> str:
    metric_names = max((list(scores) for scores in scores_by_label.values()), key=len)
    rows = [["Scores x100", *metric_names]]
    for label, scores in scores_by_label.items():
        rows.append([label, *(f"{100 * scores[name]:.1f}" if name in scores else "" for name in metric_names)])
    return format_table(rows)


def format_evaluation(split: str, result: dict[str, Any]) -> str:
    """Format the `result` of `evaluate` or `score`."""
    scores_by_label = {split: {name: value for name, value in result.items() if isinstance(value, float)}}
    if "intervals" not in result:
        return format_score_table(scores_by_label)
    scores_by_label["  95% interval, from"] = {name: low for name, (low, _) in result["intervals"].items()}
    scores_by_label["  to"] = {name: high for name, (_, high) in result["intervals"].items()}
    statistics_by_label = {"These captions": result["qualities"]}
    if result["human"]:
        scores_by_label["one person against the others"] = result["human"]["scores"]
        statistics_by_label["One person's"] = result["human"]["qualities"]
    rows = [["", *statistics_by_label]]
    for name in result["qualities"]:
        label, format_spec = LABELS[name]
        rows.append([label, *(format(statistics[name], format_spec) for statistics in statistics_by_label.values())])
    return f"{format_score_table(scores_by_label)}\n\n{format_table(rows)}"


def format_comparison(results: Mapping[str, PairedTest]) -> str:
    rows = [["Scores x100", "First", "Second", "Difference", "95% interval", "p"]]
    for name, result in results.items():
        rows.append(
            [
                name,
                f"{100 * result.first:.1f}",
                f"{100 * result.second:.1f}",
                f"{100 * result.difference:+.1f}",
                " to ".join(f"{100 * bound:+.1f}" for bound in result.interval),
                f"{result.p:.4f}",
            ]
        )
    conclusion = describe_paired_test("CIDEr", results["CIDEr"])
    return f"{format_table(rows)}\n\n{conclusion} Another training seed would move it too."


def format_run_table(runs: Sequence[RunSummary]) -> str:
    has_mixed_data = len({run.data for run in runs}) > 1
    setting_keys = list(dict.fromkeys(key for run in runs for key in run.settings))
    column_keys = sorted(setting_keys, key=lambda key: key not in _PRIORITY_SETTINGS)[:_MAX_SETTING_COLUMNS]
    labels = ["Run", "Data", *column_keys] if has_mixed_data else ["Run", *column_keys]
    rows = [[*labels, "Val CIDEr", "95% interval", "Val BLEU-4", "Test CIDEr", "Test BLEU-4", "Words", "Minutes"]]
    for run in runs:
        row = [f"{run.run} (best of {run.trials})" if run.trials else run.run]
        if has_mixed_data:
            row.append(str(run.data))
        row += [format_setting(run.settings.get(key)) for key in column_keys]
        rows.append(row + _format_run_results(run))

    notes = ["Scores are x100. Words: distinct ones in the validation captions. Minutes: of training."]
    omitted_keys = [key for key in setting_keys if key not in column_keys]
    if omitted_keys:
        notes.append(f"They also differ in {format_truncated_list(omitted_keys)}; --json has every value.")
    if has_mixed_data:
        notes.append("Runs with different Data were validated on different images or references: do not compare them.")
    return "\n".join([format_table(rows, len(labels)), "", *notes])


def _format_run_results(run: RunSummary) -> list[str]:
    val_scores = run.scores["val"]
    test_scores = run.scores.get("test")
    details = run.details["val"]
    return [
        f"{100 * val_scores['CIDEr']:.1f}",
        "-".join(f"{100 * bound:.1f}" for bound in details.intervals["CIDEr"]),
        f"{100 * val_scores['Bleu_4']:.1f}",
        *(f"{100 * test_scores[name]:.1f}" if test_scores else "-" for name in ("CIDEr", "Bleu_4")),
        f"{details.qualities['words_used']:,}",
        f"{run.training_seconds / 60:.1f}",
    ]


def format_search_summary(search: SearchSummary) -> str:
    table = format_table(build_trial_rows(search), left_columns=2)
    errors = [
        escape_control_characters(f"Trial {trial.number}: {trial.error}") for trial in search.trials if trial.error
    ]
    return "\n".join([table, "", *errors, describe_search(search), ""])


def format_run_summary(report: Report, output_directory: str) -> str:
    scores_by_label = {
        f"val: {phase}, {method}": scores
        for phase, scores_by_method in report.validation.items()
        for method, scores in scores_by_method.items()
    }
    if "test" in report.scores:
        method = report.recipe["decoding"]["method"]
        scores_by_label[f"test: {report.selected.phase}, {method}"] = report.scores["test"]
    model_path = escape_control_characters(posixpath.join(output_directory, "model"))
    page_path = escape_control_characters(posixpath.join(output_directory, "report.html"))
    table = format_score_table(scores_by_label)
    return f"{table}\n\n{describe_selection(report)}\nModel: {model_path}\nReport: {page_path}"


def format_store_table(entries: list[dict[str, Any]]) -> str:
    rows = [["Entry", "What", "MB", "Days since written"]]
    for entry in entries:
        rows.append([entry["name"], entry["about"], f"{entry['bytes'] / 1e6:,.1f}", f"{entry['days']:.1f}"])
    total_bytes = sum(entry["bytes"] for entry in entries)
    rows.append(["Total", "", f"{total_bytes / 1e6:,.1f}", ""])
    return format_table(rows, left_columns=2)


def format_job_table(jobs: list[dict[str, Any]]) -> str:
    rows = [
        (job["id"], job["status"], job["started"], format_setting(job["exit_code"]), job["command"]) for job in jobs
    ]
    return format_table([("Job", "Status", "Started", "Exit code", "Command"), *rows], left_columns=5)


def format_dataset_summary(summary: dict[str, Any]) -> str:
    rows = [(split, f"{counts['images']:,}", f"{counts['captions']:,}") for split, counts in summary["splits"].items()]
    lines = [
        f"{escape_control_characters(summary['source'])} ({summary['layout']} layout)",
        "",
        format_table([("Split", "Images", "Captions"), *rows]),
        "",
    ]
    if summary.get("vocabulary"):
        from captionry.text.lexicon import describe_lexicon

        lines.append(describe_lexicon(summary["vocabulary"]))
    lines += map(escape_control_characters, list_dataset_notes(summary))
    return "\n".join(lines)


def list_dataset_notes(summary: dict[str, Any]) -> list[str]:
    """Return the reader's notes, the leaks between splits, and the skipped images, one topic on each line."""
    lines = list(summary["notes"])
    for cause, label in _CROSS_SPLIT_LABELS.items():
        leaks = [_format_leak(link["images"]) for link in summary["across_splits"] if link["why"] == cause]
        if leaks:
            examples = format_truncated_list(leaks, _MAX_LISTED_IMAGES)
            lines.append(f"{label} in several splits, which inflates scores: {len(leaks):,}. {examples}")
    images_by_reason: dict[str, list[str]] = {reason: [] for reason in summary["skipped_counts"]}
    for skipped in summary["skipped"]:
        images_by_reason[skipped["reason"]].append(skipped["image"])
    for reason, names in images_by_reason.items():
        lines.append(f"Skipped {len(names):,}, {reason}: {format_truncated_list(names, _MAX_LISTED_IMAGES)}")
    return lines


def _format_leak(images_by_split: dict[str, list[str]]) -> str:
    return " = ".join(f"{names[0]} ({split})" for split, names in images_by_split.items())
