"""The order in which a search runs trials, with synthetic curves instead of training."""

import time

import pytest

from captionry.recipe import load_recipe
from captionry.search.settings import Search
from captionry.search.space import Space
from captionry.search.state import SearchState
from captionry.training.callbacks import TrainerCallback
from captionry_jobs.outputs.run_directory import SEARCH_STATE_FILE, RunDirectory
from captionry_jobs.search.controller import SearchController

EPOCHS = 6


def simulate_search(output_directory, concurrency=2, diverges_at=None, **settings):
    """Return the final state, and the trial number of each epoch that ran. `diverges_at` is (trial number, epoch).

    Each trial is better than all earlier ones, which is the worst case for a scheduler that cannot pause trials.
    """
    space = {"gan.lambda": [percent / 100 for percent in range(30, 60)]}
    search = Search.parse({"space": space, "sampler": "grid", "trials": 12} | settings, "Search")
    running = []
    steps = []
    with RunDirectory.claim(output_directory, "key", overwrite=False) as directory:
        state = SearchState.resume(directory.location / SEARCH_STATE_FILE, "key", "CIDEr", search.sign)
        controller = SearchController(
            Space(search, load_recipe()), state, directory, time.monotonic(), TrainerCallback()
        )
        while True:
            while len(running) < concurrency and (started := controller.start_next_trial()):
                running.append(started)
            if not running:
                return state, steps
            trial = running.pop(0).model_copy(deep=True)
            trial.curve.append((len(trial.curve) + 1, search.sign * trial.number))
            trial.figures = {"CIDEr": trial.curve[-1][1]}
            steps.append(trial.number)
            if len(trial.curve) == EPOCHS:
                trial.state = "finished"
            if (trial.number, len(trial.curve)) == diverges_at:
                trial.state = "diverged"
                trial.error = "NaN"
            controller.record(trial)
            if trial.state == "unfinished":
                running.append(trial)


@pytest.mark.parametrize("goal", ["max", "min"])
def test_only_best_trials_of_full_rung_are_promoted(tmp_path, goal):
    state, steps = simulate_search(tmp_path, concurrency=1, goal=goal)
    assert [len(trial.curve) for trial in state.trials] == [6] + [1] * 7 + [3, 3, 6, 6]
    assert state.select_best_trial().number == 11
    assert len(steps) < 12 * EPOCHS / 2


@pytest.mark.parametrize("concurrency", [2, 5, 12])
def test_best_trial_finishes_at_any_concurrency(tmp_path, concurrency):
    state, _ = simulate_search(tmp_path, concurrency)
    assert state.select_best_trial().number == 11
    assert {trial.state for trial in state.trials} <= {"finished", "stopped"}


def test_next_best_trial_is_promoted_if_best_diverges(tmp_path):
    assert simulate_search(tmp_path, concurrency=1, trials=3, diverges_at=(2, 2))[0].select_best_trial().number == 1


def test_time_budget_promotes_best_trial_immediately(tmp_path):
    assert simulate_search(tmp_path, concurrency=1, trials=3, minutes=60)[1] == [0] * 6 + [1] * 6 + [2] * 6


def test_stopped_trials_resume_only_with_larger_budget(tmp_path):
    assert simulate_search(tmp_path, concurrency=1, trials=3)[0].trials[1].state == "stopped"
    assert simulate_search(tmp_path, concurrency=1, trials=3)[1] == []
    assert (
        simulate_search(tmp_path, concurrency=1, trials=3, early_stopping={"reduction": 1.1})[0].trials[1].state
        == "finished"
    )
