"""The state of a search. Resuming needs only this and the store.

The field names are the keys of search.json, which docs/formats.md describes.
"""

import csv
import io
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from captionry.metrics.frequencies import is_cider_always_zero, is_small_split
from captionry.storage.format_versions import check_format
from captionry.storage.paths import Location
from captionry.utils.errors import CaptionryError
from captionry.utils.spreadsheets import escape_formula

FORMAT_VERSION = 1

# The next command resumes an `unfinished` or `failed` trial. A `stopped` trial may be promoted.
TrialState = Literal["unfinished", "finished", "stopped", "diverged", "invalid", "failed"]


class Trial(BaseModel):
    number: int
    settings: dict[str, Any]
    state: TrialState = "unfinished"
    error: str | None = None
    curve: list[tuple[float, float]] = []  # (epoch, objective value) for each validation
    figures: dict[str, float] = {}  # the validation metrics of its best model so far
    trained: dict[str, float] = {}  # training seconds by stage key

    @property
    def is_open(self) -> bool:
        """Whether the next command resumes this trial."""
        return self.state in ("unfinished", "failed")


class SearchState(BaseModel):
    format_version: int = FORMAT_VERSION
    key: str  # hashes the data, the recipe, the space and the objective
    objective: str
    sign: int
    trials: list[Trial] = []
    shared: dict[str, float] = {}  # training seconds by stage key, for the stages that all trials share
    concurrent: int = 1
    seconds: float = 0.0  # the total over all commands, without writing the report
    trial_seconds: float = 0.0  # the part of `seconds` in which trials ran
    small_split_images: int | None = None  # the size of the validation split, if it is small
    uses_training_frequencies: bool = False  # whether the trials' CIDEr also counts training references

    @classmethod
    def resume(cls, file: Location, key: str, objective: str, sign: int) -> "SearchState":
        """Return the state in `file` if it belongs to the search `key`, and otherwise an empty state."""
        stored = file.read_json() if file.is_file() else None
        if not isinstance(stored, dict) or stored.get("key") != key:
            return cls(key=key, objective=objective, sign=sign)
        check_format(stored.get("format_version"), FORMAT_VERSION, str(file))
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            raise CaptionryError(f"{file} is damaged. Delete it; finished phases stay in the store.") from error

    def set_validation_split(self, references: list[list[str]]) -> None:
        """Choose the CIDEr that scores the trials, given the `references` of each validation image.

        Trials that were scored with only a small split's document frequencies stay valid, and new trials are scored
        in the same way. If that CIDEr was always 0, the trials kept their first epoch, so they run again.
        """
        if not is_small_split(len(references)):
            return
        self.small_split_images = len(references)
        if self.uses_training_frequencies or (self.trials and not is_cider_always_zero(references)):
            return
        self.uses_training_frequencies = True
        self.trials = [Trial(number=trial.number, settings=trial.settings) for trial in self.trials]
        self.shared = {}
        self.trial_seconds = 0.0

    def select_best_trial(self) -> Trial:
        """Return the best finished trial. Ties go to the earliest trial, and so to the base recipe."""
        finished = [trial for trial in self.trials if trial.state == "finished" and self.objective in trial.figures]
        if not finished:
            reason = self.trials[0].error or f"Trial 0 has no {self.objective}."
            raise CaptionryError(f"No trial finished with a value of {self.objective}. {reason}")
        return max(finished, key=lambda trial: self.sign * trial.figures[self.objective])

    def summarize(self) -> dict[str, Any]:
        """Return the report's `search` section."""
        stage_keys = [*self.shared, *(key for trial in self.trials for key in trial.trained)]
        phases = [key.rpartition("-")[0] for key in stage_keys]
        trial_seconds = sum(seconds for trial in self.trials for seconds in trial.trained.values())
        return self.model_dump(mode="json", exclude={"format_version", "key"}) | {
            "best": self.select_best_trial().number,
            "times_trained": {phase: phases.count(phase) for phase in phases},
            "training_seconds": sum(self.shared.values()) + trial_seconds / self.concurrent,
        }

    def format_csv(self) -> bytes:
        """Return one CSV row per trial, escaped so that a spreadsheet evaluates no formula."""
        rows = [
            {"trial": trial.number, "state": trial.state, "epochs": trial.curve[-1][0] if trial.curve else None}
            | trial.settings
            | trial.figures
            | {"seconds": round(sum(trial.trained.values()), 1), "error": trial.error}
            for trial in self.trials
        ]
        text = io.StringIO()
        writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows({name: escape_formula(value) for name, value in row.items()} for row in rows)
        return text.getvalue().encode("utf-8-sig")
