"""Sampling the next trial's settings. They depend only on the search state, so resuming a search does not alter it."""

import math
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from captionry.search.settings import Range
from captionry.search.space import Settings, Space
from captionry.search.state import SearchState, Trial

# With Optuna's default of 10, a search of the default size would be almost entirely random.
_STARTUP_TRIAL_COUNT = 5
_MAX_SAMPLING_ATTEMPTS = 20
_STEPS_PER_EPOCH = 10_000  # Optuna's steps are integers, and epochs may be fractional


def propose_settings(space: Space, state: SearchState) -> Settings | None:
    """Return untried settings, starting with those of the base recipe, or None if there are no more."""
    if not state.trials:
        return space.get_base_settings()
    tried_settings = [trial.settings for trial in state.trials]
    if space.search.sampler != "grid":
        distributions = {key: _build_distribution(space, key) for key in space.values}
        study = _build_study(space, state, distributions)
        for _ in range(_MAX_SAMPLING_ATTEMPTS):
            parameters = study.ask(distributions).params
            settings = {key: _round_value(parameters[key], space.values[key]) for key in distributions}
            if settings not in tried_settings:
                return settings
    if not space.size:
        return None
    return next((settings for settings in space.iterate_grid() if settings not in tried_settings), None)


def _build_study(space: Space, state: SearchState, distributions: dict[str, BaseDistribution]) -> optuna.Study:
    """Replay the completed trials into a new study."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seed = (space.recipe.seed * 1_000_003 + len(state.trials)) % 2**32
    sampler: optuna.samplers.BaseSampler
    if space.search.sampler == "optuna":
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_STARTUP_TRIAL_COUNT)
    else:
        sampler = optuna.samplers.RandomSampler(seed)
    study = optuna.create_study(sampler=sampler, direction="maximize")
    trials = [trial for trial in state.trials if not trial.is_open and space.contains(trial.settings)]
    comparison_epoch = _find_comparison_epoch(trials)
    study.add_trials([_to_optuna_trial(trial, comparison_epoch, state, distributions) for trial in trials])
    return study


def _find_comparison_epoch(trials: list[Trial]) -> float:
    """Return the last epoch that enough trials reached, or infinity if enough have finished.

    Without this limit, trial 0 would rank first only because it always runs to completion.
    """
    last_epochs = [
        math.inf if trial.state == "finished" else trial.curve[-1][0]
        for trial in trials
        if trial.curve and not trial.error
    ]
    return min(sorted(last_epochs)[-_STARTUP_TRIAL_COUNT:], default=math.inf)


def _to_optuna_trial(
    trial: Trial, comparison_epoch: float, state: SearchState, distributions: dict[str, BaseDistribution]
) -> optuna.trial.FrozenTrial:
    """Convert `trial`. Optuna ranks a pruned trial below those with more steps, so a diverged trial gets none."""
    is_complete = trial.state == "finished" and state.objective in trial.figures and comparison_epoch == math.inf
    curve = [] if trial.error else [(epoch, value) for epoch, value in trial.curve if epoch <= comparison_epoch]
    return optuna.trial.create_trial(
        state=optuna.trial.TrialState.COMPLETE if is_complete else optuna.trial.TrialState.PRUNED,
        value=state.sign * trial.figures[state.objective] if is_complete else None,
        params=trial.settings,
        distributions=distributions,
        intermediate_values={round(epoch * _STEPS_PER_EPOCH): state.sign * value for epoch, value in curve},
    )


def _build_distribution(space: Space, key: str) -> BaseDistribution:
    values = space.values[key]
    declared_values = space.search.space[key]
    if isinstance(values, Range):
        return FloatDistribution(values.low, values.high, values.log)
    if isinstance(declared_values, Range):
        return IntDistribution(values[0], values[-1], declared_values.log)
    return CategoricalDistribution(values)


def _round_value(value: Any, values: Range | Sequence[Any]) -> Any:
    """Round a float to three significant digits if its range is wide enough, so that tables show its exact value."""
    if not isinstance(values, Range):
        return value
    is_wide = values.high - values.low > max(abs(values.low), abs(values.high)) / 10
    return min(max(float(f"{value:.3g}"), values.low), values.high) if is_wide else value
