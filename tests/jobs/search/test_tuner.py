"""What Ray Tune receives from a search."""

import shutil
import time
from types import SimpleNamespace

import pytest

from captionry.recipe import load_recipe
from captionry.search.settings import Search
from captionry.search.space import Space
from captionry.search.state import SearchState
from captionry.training.callbacks import ForwardingCallback, MetricsEvent
from captionry_jobs.outputs.run_directory import RunDirectory
from captionry_jobs.search import tune, tuner
from captionry_jobs.search.controller import SearchController
from captionry_jobs.search.coordinator import TrialCoordinator
from captionry_jobs.search.trainable import UPDATE_KEY, TrialUpdate


def test_adapter_suggests_hyperparameters_and_routes_updates(tmp_path, caplog):
    caplog.set_level("INFO", "captionry_jobs")
    recipe = load_recipe()
    space = Space(Search.parse({"space": {"gan.lambda": [0.75]}}, "Test"), recipe)
    state = SearchState(key="key", objective="CIDEr", sign=1)
    coordinator = TrialCoordinator()
    coordinator_handle = SimpleNamespace(assign_trial=SimpleNamespace(remote=coordinator.assign_trial))
    events = []
    with RunDirectory.claim(tmp_path, "key", overwrite=False) as directory:
        controller = SearchController(space, state, directory, time.monotonic(), ForwardingCallback(events.append))
        adapter = tuner._TuneAdapter(controller, coordinator_handle)
        assert adapter.suggest_config("first") == {"gan.lambda": recipe.gan.lambda_}
        assert adapter.suggest_config("second") == {"gan.lambda": 0.75}
        assert adapter.suggest_config("third") is None

        event = MetricsEvent("trial-1/gan", 1, {"train/loss": 1.0})
        assert adapter.process_update("second", TrialUpdate(["A message."], [event], None))
        trial = coordinator.pop_trial("second").model_copy(update={"state": "finished", "figures": {"CIDEr": 0.5}})
        assert not adapter.process_update("second", TrialUpdate([], [], trial))
    assert events == [event]
    assert "A message." in caplog.messages
    assert state.select_best_trial().settings == {"gan.lambda": 0.75}


@pytest.mark.slow
def test_tune_results_hold_hyperparameters_and_objective(trained_runs, tmp_path, monkeypatch):
    result_grids = []
    run_tuner = tuner.run_tuner
    monkeypatch.setattr(tuner, "run_tuner", lambda *arguments: result_grids.append(run_tuner(*arguments)))
    store = shutil.copytree(trained_runs.store, tmp_path / "store")
    recipe = trained_runs.recipes["new"].with_overrides({"mle.epochs": 2}, "Test")
    # With one trial at a time, the second trial reuses the first trial's actor.
    settings = {"space": {"mle.learning_rate": [1e-5]}, "objective": "ROUGE_L", "early_stopping": None, "concurrent": 1}

    report = tune(
        trained_runs.data, tmp_path / "out", search=Search.parse(settings, "Test"), recipe=recipe, store=store
    )

    (results,) = result_grids
    trials = report["search"]["trials"]
    assert [trial["state"] for trial in trials] == ["finished", "finished"]
    assert len(results) == 2
    for result in results:
        trial = trials[result.metrics["trial_number"]]
        assert result.config == trial["settings"]
        assert result.metrics["ROUGE_L"] == trial["figures"]["ROUGE_L"]
        assert result.metrics["epoch"] == 2
        assert UPDATE_KEY not in result.metrics
    assert results.get_best_result().metrics["ROUGE_L"] == trials[report["search"]["best"]]["figures"]["ROUGE_L"]
    assert list((tmp_path / "out" / "tensorboard" / "trial-1" / "mle").iterdir())
