"""A search file: the recipe keys to vary, the objective, and the budget."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from captionry.config import yaml_files
from captionry.config.sections import BaseConfig, PositiveFloat, PositiveInt
from captionry.metrics.caption_statistics import LABELS
from captionry.storage.paths import PathLike
from captionry.utils.formatting import suggest_closest_name

SCORES = ("CIDEr", "greedy_CIDEr", "Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "ROUGE_L", "METEOR")
OBJECTIVES = (*SCORES, "AUC_wrong", "AUC_greedy", *LABELS)
_MINIMIZED_OBJECTIVES = ("AUC_greedy", "copied", "bad_endings", "repeats", "repeated_words")
_DEFAULT_TRIAL_COUNT = 12


class Range(BaseConfig):
    low: float
    high: float
    log: bool = False

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low must be less than high; got low={self.low:g} and high={self.high:g}.")
        if self.log and self.low <= 0:
            raise ValueError(f"log=true requires low above 0; got {self.low:g}.")
        return self


class EarlyStopping(BaseConfig):
    grace_epochs: PositiveFloat = 1
    reduction: Annotated[float, Field(gt=1)] = 3


class Search(BaseConfig):
    space: Annotated[dict[str, Range | list[Any]], Field(min_length=1)]
    objective: str = "CIDEr"
    goal: Literal["max", "min"] | None = None
    sampler: Literal["optuna", "random", "grid"] = "optuna"
    early_stopping: EarlyStopping | None = EarlyStopping()
    trials: PositiveInt | None = None
    minutes: PositiveFloat | None = None
    concurrent: PositiveInt | None = None
    trials_per_gpu: PositiveInt = 1

    @field_validator("space", mode="before")
    @classmethod
    def _parse_space(cls, space: Any) -> Any:
        """Distinguish ranges from lists here, since validating a union would report each error twice."""
        if not isinstance(space, dict):
            return space
        for key, values in space.items():
            is_list = isinstance(values, list) and values and not any(isinstance(item, dict | list) for item in values)
            is_range = isinstance(values, Range) or (isinstance(values, dict) and "low" in values)
            if not (is_list or is_range):
                raise ValueError(
                    f"'{key}' needs a list of values, or a range. Write keys with dots, as in "
                    "'gan.lambda: {low: 0, high: 1}'."
                )
        return {
            key: Range.parse(values, f"The range of {key}") if isinstance(values, dict) else values
            for key, values in space.items()
        }

    @field_validator("objective")
    @classmethod
    def _validate_objective(cls, name: str) -> str:
        if name not in OBJECTIVES:
            raise ValueError(f"unknown metric '{name}'. {suggest_closest_name(name, OBJECTIVES)}")
        return name

    @property
    def sign(self) -> int:
        """1 if the objective is maximized, and -1 if it is minimized."""
        return -1 if self.goal == "min" or (self.goal is None and self.objective in _MINIMIZED_OBJECTIVES) else 1

    def get_key_fields(self) -> dict[str, Any]:
        """Return what identifies a search. Its budget, sampler and placement may change when it is resumed."""
        return {"space": self.space, "objective": self.objective}

    @property
    def max_trials(self) -> int | None:
        """The trial budget, or None if only the time budget or the end of a grid stops the search."""
        return self.trials or (None if self.minutes or self.sampler == "grid" else _DEFAULT_TRIAL_COUNT)


def load_search(source: PathLike = "lambda", overrides: Mapping[str, Any] | None = None) -> Search:
    """Read a shipped search by name, or a file. `overrides` replaces its top-level keys."""
    values = yaml_files.read_config_file(yaml_files.find_config_file("search", str(source)))
    return Search.parse(values | dict(overrides or {}), f"Search {source}")
