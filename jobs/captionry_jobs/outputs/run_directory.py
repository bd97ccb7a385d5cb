"""The output directory of a run or a search: one command at a time, and results that are replaced atomically."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from captionry.bundle import Bundle
from captionry.config.yaml_loader import parse_yaml
from captionry.data import Dataset
from captionry.inference.input_files import list_dataset_files
from captionry.recipe import Recipe
from captionry.recipe.phases import PHASES
from captionry.report.runs import REPORT_FILE, read_report
from captionry.report.schema import Report
from captionry.storage.bundle_paths import MANIFEST, list_weights_files
from captionry.storage.overwrite import path_exists, require_not_inputs, require_writable
from captionry.storage.paths import PARTIAL_SUFFIX, Location, PathLike, suppress_invalid_input
from captionry.storage.transaction import (
    STAGING_ROOT,
    PendingChanges,
    RunRecord,
    apply_pending_changes,
    commit_changes,
    delete_empty_directories,
    get_staging_directory,
    read_record,
    write_record,
)
from captionry.utils.errors import CaptionryError
from captionry_jobs.outputs.locks import lock_directory

SEARCH_STATE_FILE = "search.json"
TRIALS_FILE = "trials.csv"
TENSORBOARD_DIRECTORY = "tensorboard"
PREDICTIONS_DIRECTORY = "predictions"
PAGE_FILE = "report.html"
REPORT_FILES = (REPORT_FILE, PAGE_FILE)

_RESULT_NAMES = ("model", SEARCH_STATE_FILE, TRIALS_FILE, PREDICTIONS_DIRECTORY, *REPORT_FILES)
# These are written while a command runs, so a later command with the same key keeps them.
_LIVE_NAMES = (SEARCH_STATE_FILE, TRIALS_FILE, TENSORBOARD_DIRECTORY)


@dataclass(frozen=True)
class RunDirectory:
    """A locked output directory. `claim` creates it."""

    location: Location
    key: str  # of the data and the settings of the command
    check_held: Callable[[], None]  # raises `CaptionryError` if the lock was lost
    overwrite: bool
    dataset: Dataset | None
    has_same_key: bool  # whether the files in `location` were written under `key`
    live_directory: Location  # receives the curves and the search record while the command runs

    @classmethod
    @contextlib.contextmanager
    def claim(
        cls, out: PathLike, key: str, overwrite: bool, inputs: Iterable[Location] = (), dataset: Dataset | None = None
    ) -> Iterator[RunDirectory]:
        """Lock `out`, or raise `CaptionryError`. Earlier results stay unchanged until `publish`.

        No file of `inputs` or `dataset` is replaced, even with `overwrite`.
        """
        location = Location.from_uri(out)
        with lock_directory(location) as check_held:
            apply_pending_changes(location)
            record = read_record(location)
            has_same_key = record is not None and record.key == key
            existing_results = [name for name in _RESULT_NAMES if path_exists(location / name)]
            if record is None and path_exists(location / TENSORBOARD_DIRECTORY):
                existing_results.append(TENSORBOARD_DIRECTORY)
            _require_directories(location)
            replaced = {*_list_owned_files(location), *_infer_committed_files(location), SEARCH_STATE_FILE, TRIALS_FILE}
            require_not_inputs([location / name for name in sorted(replaced)], inputs)
            if existing_results and not has_same_key and not overwrite:
                raise CaptionryError(
                    f"{location} already holds {existing_results[0]} from other data, another recipe or another "
                    "search. Use another --out, or add --overwrite to replace it."
                )

            has_results = (location / "model" / MANIFEST).is_file() if has_same_key else bool(existing_results)
            if not has_results and not has_same_key:
                _delete_files(location, _list_curves(location))  # of an unfinished run
                write_record(location, RunRecord(key=key, files=[]))
                has_same_key = True
            live_directory = get_staging_directory(location, key) if has_results else location
            yield cls(location, key, check_held, overwrite, dataset, has_same_key, live_directory)

    @property
    def staging_directory(self) -> Location:
        return get_staging_directory(self.location, self.key)

    def find_search_state(self) -> Location:
        """Return the most recent search record. It may be missing, or belong to another key."""
        live_file = self.live_directory / SEARCH_STATE_FILE
        return live_file if live_file.is_file() else self.location / SEARCH_STATE_FILE

    def has_curves(self, phase: str) -> bool:
        directories = [self.live_directory, self.location] if self.has_same_key else [self.live_directory]
        return any((directory / TENSORBOARD_DIRECTORY / phase).list_files() for directory in directories)

    def require_unowned_writable(self, names: Iterable[str]) -> None:
        """Apply the overwrite rule to those of the output files `names` that Captionry did not write."""
        unowned = sorted(set(names) - _list_owned_files(self.location))
        data_files = list_dataset_files(self.dataset) if self.dataset else ()
        require_writable([self.location / name for name in unowned], self.overwrite, data_files)

    def start_staging(self) -> Location:
        """Discard what an interrupted `publish` staged, and return the directory for the new predictions."""
        self.check_held()
        for name in ("model", PREDICTIONS_DIRECTORY):
            (self.staging_directory / name).delete_directory()
        return self.staging_directory / PREDICTIONS_DIRECTORY

    def publish(self, bundle: Bundle, report: Report, page: str) -> None:
        """Replace all results at once. The predictions are staged already, and the curves are closed."""
        staging = self.staging_directory
        bundle.save(staging / "model")
        (staging / REPORT_FILE).write_json(report.to_dict())
        (staging / PAGE_FILE).write_bytes(page.encode())
        staged = {name for name in staging.list_files() if not name.endswith(PARTIAL_SUFFIX)}
        self.require_unowned_writable(staged)

        stale = _list_owned_files(self.location) - staged
        if self.has_same_key:
            stale = {name for name in stale if name.partition("/")[0] not in _LIVE_NAMES}
        self.check_held()
        commit_changes(self.location, self.key, PendingChanges(staged=sorted(staged), stale=sorted(stale)))
        if not self.has_same_key:
            (self.location / STAGING_ROOT).delete_directory()  # of other interrupted commands


def _require_directories(location: Location) -> None:
    for name in ("model", PREDICTIONS_DIRECTORY, TENSORBOARD_DIRECTORY):
        if (location / name).is_file():
            raise CaptionryError(f"{location / name} is a file; expected a directory. Move it, or use another --out.")


def _delete_files(location: Location, names: list[str]) -> None:
    for name in names:
        (location / name).delete()
    delete_empty_directories(location, names)


def _list_owned_files(location: Location) -> set[str]:
    """Return the relative paths of the results that Captionry wrote. Only these are replaced or deleted."""
    record = read_record(location)
    names: set[str] = set()
    if record and record.files is not None:
        names.update(record.files)
    elif record or _has_report(location):
        names.update(_infer_committed_files(location))
    names.update(_list_curves(location))
    if _is_search_record(location / SEARCH_STATE_FILE):
        names.update((SEARCH_STATE_FILE, TRIALS_FILE))
    return names


def _list_curves(location: Location) -> list[str]:
    """Return the relative paths of the TensorBoard event files of registered phases."""
    phases = "|".join(map(re.escape, PHASES))
    pattern = re.compile(rf"((trial|member)-\d+/)*({phases})/events\.out\.tfevents\.[^/]+")
    names = (location / TENSORBOARD_DIRECTORY).list_files()
    return [f"{TENSORBOARD_DIRECTORY}/{name}" for name in names if pattern.fullmatch(name)]


def _list_validation_predictions(location: Location) -> list[str]:
    """Return the file names of the validation predictions of registered phases."""
    phases = "|".join(re.escape(phase.name) for phase in PHASES.values() if phase.trains_generator)
    pattern = re.compile(rf"val(-({phases})-(beam|greedy|sample))?\.json")
    return [name for name in (location / PREDICTIONS_DIRECTORY).list_files() if pattern.fullmatch(name)]


def _has_report(location: Location) -> bool:
    with suppress_invalid_input():
        read_report(location)
        return True
    return False


def _is_search_record(file: Location) -> bool:
    content = None
    with suppress_invalid_input():
        content = file.read_json() if file.is_file() else None
    return isinstance(content, dict) and content.keys() >= {"format_version", "key", "trials"}


def _infer_committed_files(location: Location) -> list[str]:
    """Return the files of a run whose record lists none, from the recipe in its bundle."""
    member_count = 1
    has_test_predictions = True
    recipe_file = location / "model" / "recipe.yaml"
    with suppress_invalid_input():
        if recipe_file.is_file():
            recipe = Recipe.parse(parse_yaml(recipe_file.read_text(), str(recipe_file)), str(recipe_file))
            member_count = recipe.members
            has_test_predictions = recipe.evaluation.test
    model_files = [MANIFEST, "recipe.yaml", "vocabulary.json", *list_weights_files(member_count)]
    predictions = _list_validation_predictions(location)
    if has_test_predictions:
        predictions.append("test.json")
    return [
        *REPORT_FILES,
        *(f"model/{name}" for name in model_files),
        *(f"{PREDICTIONS_DIRECTORY}/{name}" for name in predictions),
    ]
