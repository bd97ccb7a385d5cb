"""Reading the reports of finished runs, and summarizing them for comparison."""

import logging
import os
import posixpath
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from pydantic import ValidationError

from captionry.recipe.phases import PHASES
from captionry.report.schema import FORMAT_VERSION, Report, ReportModel, Scores, SelectedModel, SplitDetails
from captionry.storage.format_versions import check_format
from captionry.storage.paths import Location, PathLike
from captionry.storage.transaction import RUN_MARKER, read_committed
from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import format_truncated_list

logger = logging.getLogger(__name__)

REPORT_FILE = "report.json"

# These keys distinguish a report of any format version from an unrelated file of the same name.
_IDENTIFYING_KEYS = {"captionry", "scores", "recipe", "members", "phases", "details", "guidance"}
_IGNORED_SETTINGS = {"workers", "checkpoint_seconds", "evaluation"}  # they do not affect the model


class RunSummary(ReportModel):
    """One row of `captionry runs`."""

    run: str
    data: int  # equal for runs that were validated on the same images and references; only those are comparable
    selected: SelectedModel
    scores: dict[str, Scores]
    details: dict[str, SplitDetails]
    trials: int | None  # None unless the run is the result of a search
    training_seconds: float
    settings: dict[str, Any]  # the recipe keys in which the listed runs differ


def read_report(run_directory: Location) -> Report:
    """Return the committed report in `run_directory`, or raise `CaptionryError`."""
    return read_committed(run_directory, _read_report_file)


def _read_report_file(directory: Location) -> Report:
    file = directory / REPORT_FILE
    if not file.is_file():
        raise CaptionryError(f"There is no finished run in {directory}.")
    content = file.read_json()
    if not (isinstance(content, dict) and content.keys() >= _IDENTIFYING_KEYS):
        raise CaptionryError(f"{file} is not the report of a run.")
    check_format(content.get("format_version"), FORMAT_VERSION, str(file))
    try:
        return Report.model_validate(content)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"]))
        raise CaptionryError(f"{file} is damaged ({key}: {first_error['msg']}). Repeat the run's command.") from error


def list_runs(directories: Sequence[PathLike]) -> list[RunSummary]:
    """Summarize each run in or below `directories`, sorted by `data` and then by descending validation CIDEr."""
    reports = {}
    for name, run_directory in _find_run_directories(directories).items():
        try:
            reports[name] = read_report(run_directory)
        except CaptionryError as error:
            logger.info(f"Skipped: {error}")
    if not reports:
        paths = format_truncated_list(list(map(str, directories)))
        raise CaptionryError(f"There is no finished run in {paths}. Check the path.")

    settings_by_run = {name: _flatten_settings(report) for name, report in reports.items()}
    varied_keys = _list_varied_keys(list(settings_by_run.values()))
    data_numbers: dict[str, int] = {}  # by the hash of the validation references
    summaries = []
    for name, report in reports.items():
        settings = settings_by_run[name]
        summaries.append(
            RunSummary(
                run=name,
                data=data_numbers.setdefault(report.details["val"].references, len(data_numbers) + 1),
                selected=report.selected,
                scores=report.scores,
                details=report.details,
                trials=len(report.search.trials) if report.search else None,
                training_seconds=_sum_training_seconds(report),
                settings={key: settings[key] for key in varied_keys if key in settings},
            )
        )
    return sorted(summaries, key=lambda summary: (summary.data, -summary.scores["val"]["CIDEr"]))


def _find_run_directories(directories: Sequence[PathLike]) -> dict[str, Location]:
    """Return the run directories by display name. A run that several paths lead to appears once."""
    runs_by_real_path: dict[str, tuple[str, Location]] = {}
    for directory in directories:
        root = Location.from_uri(directory)
        if not root.is_directory():
            continue
        for file in sorted(map(PurePosixPath, root.list_files())):
            is_hidden = any(part.startswith(".") for part in file.parent.parts)
            # A run whose results are being replaced may have no report at its final path.
            if is_hidden or file.name not in (REPORT_FILE, RUN_MARKER):
                continue
            name = posixpath.join(directory, *file.parent.parts).rstrip("/")
            run_directory = (root / str(file)).parent
            real_path = str(run_directory) if run_directory.scheme else os.path.realpath(run_directory.path)
            runs_by_real_path.setdefault(real_path, (name, run_directory))
    return dict(runs_by_real_path.values())


def _flatten_settings(report: Report) -> dict[str, Any]:
    """Return the recipe's values by dotted key, without the sections of phases that the run did not have."""
    omitted_sections = _IGNORED_SETTINGS | (PHASES.keys() - report.phases.keys())
    settings = {"gan.epochs": 0}  # so that a run without a GAN phase differs from a run with one
    for name, section in report.recipe.items():
        if name in omitted_sections:
            continue
        if isinstance(section, dict):
            settings |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            settings[name] = section
    return settings


def _list_varied_keys(all_settings: list[dict[str, Any]]) -> list[str]:
    values_by_key: dict[str, list[Any]] = {}
    for settings in all_settings:
        for key, value in settings.items():
            values_by_key.setdefault(key, []).append(value)
    return [key for key, values in values_by_key.items() if any(value != values[0] for value in values)]


def _sum_training_seconds(report: Report) -> float:
    """Return the training time of all members. `report.phases` covers only the first."""
    seconds = [result.seconds for result in report.phases.values()]
    seconds += [result.seconds for result in report.guidance.values()]
    seconds += [member.seconds for member in report.members[1:]]
    return sum(seconds)
