"""A new phase, including its recipe section, requires one builder and one registration."""

import pickle
from dataclasses import replace

import pytest
import torch
from pydantic import NonNegativeInt

from captionry import CaptionryError
from captionry.bundle import Bundle
from captionry.config.sections import MleSettings
from captionry.pipeline.phase_builder import PhaseBuilder
from captionry.pipeline.plan import get_max_workers
from captionry.pipeline.runner import StageRunner
from captionry.recipe import Recipe, load_recipe
from captionry.recipe.phases import PHASES, PhaseSpec, register_phase
from captionry.storage.cache_keys import compute_cache_key
from captionry.storage.paths import Location
from captionry.training.distributed import DistributedContext
from captionry.training.objectives.mle import MleObjective
from support.factories import CPU, build_bundle, build_toy_plan


class CooldownSettings(MleSettings):
    epochs: NonNegativeInt = 0


class CooldownObjective(MleObjective):
    phase = "cooldown"
    title = "Cooldown"


class CooldownBuilder(PhaseBuilder):
    def build_objective(self, context):
        generator = context.load_input_generator(self.name)
        return CooldownObjective(generator, self.recipe.cooldown, context.training_context, context.cider_validation)


COOLDOWN = PhaseSpec(
    name=CooldownObjective.phase,
    title=CooldownObjective.title,
    trains_generator=True,
    is_enabled=lambda recipe: recipe.cooldown.epochs > 0,
    builder=CooldownBuilder,
)


@pytest.fixture(autouse=True)
def restore_registry():
    original_phases = dict(PHASES)
    yield
    PHASES.clear()
    PHASES.update(original_phases)
    if Recipe.model_fields.pop(COOLDOWN.name, None):
        Recipe.model_rebuild(force=True)


def assert_equal_weights(actual, expected):
    torch.testing.assert_close(dict(actual), expected, rtol=0, atol=0)


def test_registered_phase_trains_in_table_order(tmp_path):
    baseline = build_toy_plan(tmp_path)
    register_phase(COOLDOWN, CooldownSettings(), before="discriminator")
    plan = build_toy_plan(tmp_path, {"cooldown.epochs": 2, "cooldown.batch_size": 5, "gan.epochs": 1})
    assert list(plan.phases) == ["mle", "cooldown", "discriminator", "gan"]
    assert plan.phases["mle"] == baseline.phases["mle"]
    assert plan.phases["discriminator"] != baseline.phases["discriminator"]
    assert get_max_workers(plan.recipe, 50) == 5

    runner = StageRunner(pickle.loads(pickle.dumps(plan)), DistributedContext(CPU))
    runner.run()
    assert plan.is_done()
    assert [row["step"] for row in plan.phases["cooldown"].read_result()["history"]] == [10, 20]
    assert_equal_weights(runner.build_objective("cooldown").model.state_dict(), plan.phases["mle"].load_weights())
    assert_equal_weights(runner.build_objective("gan").model.state_dict(), plan.phases["cooldown"].load_weights())
    predicted_phases = {prediction.phase for prediction in plan.list_predictions() if prediction.split == "val"}
    assert predicted_phases == {"mle", "cooldown", "gan"}

    build_bundle(plan).save(Location.from_uri(tmp_path / "model"))
    assert Bundle.load(tmp_path / "model").recipe.cooldown == plan.recipe.cooldown


def test_disabled_phase_changes_no_key(tmp_path):
    baseline = build_toy_plan(tmp_path)
    baseline_recipe_key = compute_cache_key(baseline.recipe)
    register_phase(COOLDOWN, CooldownSettings(), before="discriminator")
    plan = build_toy_plan(tmp_path)
    assert plan.phases == baseline.phases
    assert compute_cache_key(plan.recipe) == baseline_recipe_key
    assert build_toy_plan(tmp_path, {"cooldown.learning_rate": 0.1}).phases == baseline.phases


def test_phase_section_is_validated_and_enters_its_keys(tmp_path):
    register_phase(COOLDOWN, CooldownSettings())
    first = build_toy_plan(tmp_path, {"cooldown.epochs": 1})
    second = build_toy_plan(tmp_path, {"cooldown.epochs": 2})
    assert list(first.phases)[-1] == "cooldown"
    assert first.phases["cooldown"] != second.phases["cooldown"]
    assert compute_cache_key(first.recipe) != compute_cache_key(second.recipe)
    with pytest.raises(CaptionryError, match="cooldown: unknown key 'epoch'"):
        load_recipe(overrides={"cooldown.epoch": 1})


@pytest.mark.parametrize(
    ("phase", "options", "message"),
    [
        (replace(COOLDOWN, name="mle"), {}, "already registered"),
        (COOLDOWN, {}, "requires default_settings"),
        (COOLDOWN, {"default_settings": CooldownSettings(epochs=1)}, "must disable"),
        (COOLDOWN, {"default_settings": CooldownSettings(), "before": "scst"}, "got 'scst'"),
        (
            replace(COOLDOWN, name="text", is_enabled=lambda recipe: False),
            {"default_settings": CooldownSettings()},
            "already has a key named 'text'",
        ),
    ],
)
def test_invalid_registration_is_rejected(phase, options, message):
    with pytest.raises(ValueError, match=message):
        register_phase(phase, **options)
    assert list(PHASES) == ["attributes", "mle", "discriminator", "gan"]
    assert "cooldown" not in Recipe.model_fields
