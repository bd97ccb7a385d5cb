"""Asynchronous successive halving (ASHA; Li et al., 2020), computed from the search state.

Trials pause at each rung, and the best are promoted. Ray Tune's ASHA must decide when a trial reaches a rung, so it
completes every early trial, which has no competitors yet, and every late trial of a sampler that is improving.
"""

import math

from captionry.search.settings import EarlyStopping
from captionry.search.state import SearchState, Trial

_ROUNDING_TOLERANCE = 1e-9  # for fractional epochs


class AshaScheduler:
    def __init__(self, state: SearchState, settings: EarlyStopping) -> None:
        self._state = state
        self._settings = settings

    def count_rungs(self, trial: Trial) -> int:
        """Return the number of rungs that `trial` has reached."""
        return self._count_rungs_at(trial.curve[-1][0]) if trial.curve else 0

    def list_promotions(self) -> list[Trial]:
        """Return the stopped trials that qualify for the next rung: lowest rung first, then best first."""
        rungs = {self.count_rungs(trial) for trial in self._state.trials if trial.state == "stopped"}
        return [
            trial
            for rung in sorted(rungs)
            for trial in self._select_top_trials(rung)
            if trial.state == "stopped" and self.count_rungs(trial) == rung
        ]

    def _select_top_trials(self, rung: int) -> list[Trial]:
        """Return the best 1/`reduction` of the trials that reached `rung`, skipping those that later had an error."""

        def get_score(trial: Trial) -> float:
            value = next(value for epoch, value in trial.curve if self._count_rungs_at(epoch) >= rung)
            return self._state.sign * value

        candidates = [trial for trial in self._state.trials if self.count_rungs(trial) >= rung]
        ranked = sorted((trial for trial in candidates if not trial.error), key=get_score, reverse=True)
        return ranked[: math.ceil(len(candidates) / self._settings.reduction)]

    def _count_rungs_at(self, epoch: float) -> int:
        exponent = math.log(epoch / self._settings.grace_epochs, self._settings.reduction)
        return max(0, 1 + math.floor(exponent + _ROUNDING_TOLERANCE))
