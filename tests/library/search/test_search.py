import csv
import io
import math
import statistics

import pytest

from captionry import CaptionryError
from captionry.config.yaml_files import list_shipped_files
from captionry.recipe import load_recipe
from captionry.search.sampler import propose_settings
from captionry.search.settings import Search, load_search
from captionry.search.space import Space
from captionry.search.state import SearchState, Trial
from captionry.storage.paths import Location
from support.factories import build_toy_plan


def build_space(space, recipe="default", **settings):
    return Space(Search.parse({"space": space, **settings}, "Search"), load_recipe(recipe))


def simulate_trials(space, trial_count, compute_objective=lambda settings: 0.0):
    state = SearchState(key="", objective="CIDEr", sign=space.search.sign)
    while len(state.trials) < trial_count and (settings := propose_settings(space, state)):
        metrics = {"CIDEr": compute_objective(settings)}
        state.trials.append(Trial(number=len(state.trials), settings=settings, state="finished", figures=metrics))
    return state


@pytest.mark.parametrize("name", list_shipped_files("search"))
def test_shipped_search_starts_with_base_recipe_and_samples_distinct_recipes(name):
    space = Space(load_search(name), load_recipe())
    recipes = [space.build_recipe(trial.settings) for trial in simulate_trials(space, 12).trials]
    assert recipes[0] == load_recipe()
    assert len(set(recipes)) == 12
    assert Search.parse(space.search.model_dump(), name) == space.search


def test_values_are_converted_to_field_types(tmp_path):
    text = "space:\r\n  gan.learning_rate: [1e-4, 0.0001, 3e-4]\r\n  gan.lambda: {low: 0, high: 1}\r\n"
    (tmp_path / "custom.yaml").write_text(text + "  gan.samples: {low: 2, high: 4}", "utf-16")
    space = Space(load_search(tmp_path / "custom.yaml"), load_recipe())
    sampled = [trial.settings for trial in simulate_trials(space, 30).trials[1:]]
    assert {settings["gan.learning_rate"] for settings in sampled} == {1e-4, 3e-4}
    assert {settings["gan.samples"] for settings in sampled} == {2, 3, 4}
    assert len({settings["gan.lambda"] for settings in sampled}) > 20


@pytest.mark.parametrize("sampler", ["grid", "random", "optuna"])
def test_finite_space_is_exhausted_without_repeats(sampler):
    space = build_space({"gan.lambda": [0, 0.1, 0.5], "gan.samples": {"low": 4, "high": 5}}, sampler=sampler)
    tried = [tuple(trial.settings.values()) for trial in simulate_trials(space, 100).trials]
    assert tried[0] == (0.1, 5)
    assert sorted(tried) == [(weight, samples) for weight in (0, 0.1, 0.5) for samples in (4, 5)]


@pytest.mark.parametrize("goal", ["max", "min"])
def test_optuna_converges_faster_than_random_sampling(goal):
    def compute_error(settings):
        return abs(math.log10(settings["gan.learning_rate"]) + 2)

    def compute_late_error(sampler):
        space = build_space({"gan.learning_rate": {"low": 1e-7, "high": 1, "log": True}}, sampler=sampler, goal=goal)
        trials = simulate_trials(space, 40, lambda settings: -space.search.sign * compute_error(settings)).trials
        return statistics.median(compute_error(trial.settings) for trial in trials[20:])

    assert compute_late_error("optuna") < 0.7 * compute_late_error("random")


def test_optuna_compares_stopped_and_finished_trials_at_same_epoch():
    space = build_space({"gan.lambda": {"low": 0, "high": 1}})
    state = simulate_trials(space, 8)
    for trial in state.trials:
        trial.state = "stopped"
        trial.curve = [(1, trial.settings["gan.lambda"])]
    state.trials[0].state = "finished"
    state.trials[0].figures = {"CIDEr": 9}
    state.trials[0].curve.append((6, 9))
    assert propose_settings(space, state)["gan.lambda"] > 0.6


def test_resumed_state_proposes_same_settings(tmp_path):
    space = Space(load_search(), load_recipe())
    file = Location.from_uri(tmp_path / "search.json")
    state = simulate_trials(space, 9, lambda settings: settings["gan.lambda"])
    state.trials[3].state = "stopped"
    state.trials[3].curve = [(0.5, 0.1)]
    state.trials[4].state = "diverged"
    file.write_json(state.model_dump())
    assert propose_settings(space, SearchState.resume(file, "", "CIDEr", 1)) == propose_settings(space, state)
    assert not SearchState.resume(file, "another search", "CIDEr", 1).trials


def test_best_trial_is_finished_and_ties_go_to_base_recipe():
    state = simulate_trials(Space(load_search(), load_recipe()), 3)
    state.trials[1].state = "stopped"
    state.trials[1].figures = {"CIDEr": 9}
    assert state.select_best_trial().number == 0
    state.trials[2].figures = {"CIDEr": 1}
    assert state.select_best_trial().number == 2
    assert state.model_copy(update={"sign": -1}).select_best_trial().number == 0


def test_csv_escapes_formulas():
    state = SearchState(key="", objective="CIDEr", sign=1, trials=[Trial(number=0, settings={"text.glove": "=1+1,é"})])
    assert next(csv.DictReader(io.StringIO(state.format_csv().decode("utf-8-sig"))))["text.glove"] == "'=1+1,é"


@pytest.mark.parametrize(
    ("key", "value", "shared"),
    [
        ("gan.lambda", 0.5, ["mle", "discriminator"]),
        ("gan.discriminator_learning_rate", 0.5, ["mle", "discriminator"]),
        ("discriminator.width", 8, ["mle"]),
        ("mle.epochs", 7, []),
        ("seed", 1, []),
    ],
)
def test_shared_phases_have_identical_stages(tmp_path, key, value, shared):
    base_plan = build_toy_plan(tmp_path)
    trial_plan = build_toy_plan(tmp_path, {key: value})
    assert build_space({key: [value]}).list_shared_phases() == shared
    assert [phase for phase, stage in base_plan.phases.items() if stage == trial_plan.phases[phase]] == shared


def test_epoch_offsets_count_only_unshared_generator_phases():
    recipe = load_recipe()
    offsets = build_space({"gan.lambda": [0.5]}).compute_epoch_offsets(recipe)
    assert offsets == {"mle": 0, "discriminator": 0, "gan": 0}
    offsets = build_space({"seed": [1]}).compute_epoch_offsets(recipe)
    assert offsets == {"mle": 0, "discriminator": recipe.mle.epochs, "gan": recipe.mle.epochs}


def test_each_optimizer_gets_its_default_learning_rate():
    space = build_space({"mle.optimizer": ["nadam", "sgd"]}, recipe="merge")
    rates = [space.build_recipe(settings).mle.learning_rate for settings in space.iterate_grid()]
    assert rates == [space.recipe.mle.learning_rate, load_recipe(overrides={"mle.optimizer": "sgd"}).mle.learning_rate]


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        ({"gan.lamda": [0.1]}, {}, "Did you mean 'lambda'"),
        ({"gan.lambda": {"low": 0, "high": 2}}, {}, "less than or equal to 1"),
        ({"gan.lambda": {"low": 0.5, "high": 0.1}}, {}, "gan.lambda: low must be less"),
        ({"gan.lambda": {"low": 0, "high": 1, "log": True}}, {}, "above 0"),
        ({"gan": {"lambda": [0.1]}}, {}, "keys with dots"),
        ({"gan.lambda": 0.1}, {}, "a list of values"),
        ({"gan.lambda": {"low": 0, "high": 1}}, {"sampler": "grid"}, "A grid needs a list"),
        ({"gan.lambda": [0.1]}, {"objective": "cider"}, "unknown metric"),
        ({"gan.lambda": [0.1]}, {"recipe": "merge"}, "no gan phase"),
        ({"data.seed": [1, 2]}, {}, "different images"),
        ({}, {}, "at least 1"),
    ],
)
def test_invalid_search_is_rejected_with_cause(space, settings, message):
    with pytest.raises(CaptionryError, match=message):
        build_space(space, **settings)
