"""The interface through which the plan and the runner use a phase of `captionry.recipe.phases.PHASES`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from captionry.config.entry_points import load_entry_point
from captionry.models import Generator
from captionry.recipe import Recipe
from captionry.recipe.phases import list_enabled_phases
from captionry.storage.paths import Location
from captionry.training.objectives.base import Objective
from captionry.training.stage import Stage

if TYPE_CHECKING:
    from captionry.pipeline.context import PhaseContext


@dataclass(frozen=True)
class StageInputs:
    """The values from which the stage keys of one phase are computed. Keys are part of the stored formats."""

    store: Location
    train_fingerprint: str
    text_fields: dict[str, Any]  # the settings that determine the vocabulary
    data_inputs: list[Any]  # the features, the splits, the seed and the vocabulary
    model_inputs: list[Any]  # the generator's settings and initial weights, and how it is validated
    previous_keys: list[str]  # of all earlier stages
    resources: Any  # the result of `PhaseBuilder.resolve_resources`


class PhaseBuilder(ABC):
    """Builds the objective of one phase. The other methods are optional hooks, called only if the phase is enabled.

    A builder is created on the driver and pickled to the workers, so it must hold no model.
    """

    # Why a model that was trained with this phase cannot be the `init` of another run, or None if it can.
    init_unsupported_reason: ClassVar[str | None] = None

    def __init__(self, name: str, recipe: Recipe) -> None:
        self.name = name
        self.recipe = recipe

    @abstractmethod
    def build_objective(self, context: "PhaseContext") -> Objective:
        """Return the objective in its initial state, on a worker. All earlier phases are complete."""

    def resolve_resources(self) -> Any:
        """Locate and validate external inputs on the driver, before feature extraction. The result is pickled."""
        return None

    def plan_stage(self, inputs: StageInputs) -> Stage:
        """Return the stage that stores the result of the phase."""
        return Stage.from_inputs(
            inputs.store,
            self.name,
            inputs.data_inputs,
            inputs.model_inputs,
            inputs.previous_keys,
            getattr(self.recipe, self.name),
            *self.list_extra_key_inputs(),
        )

    def list_extra_key_inputs(self) -> list[Any]:
        """Return what the stage depends on besides the data, the generator, earlier stages and its recipe section."""
        return []

    def plan_auxiliary_stages(self, inputs: StageInputs, stage: Stage) -> dict[str, Stage]:
        """Return the stages without training that `initialize_generator` computes after the phase's `stage`."""
        return {}

    def initialize_generator(self, generator: Generator, context: "PhaseContext") -> None:
        """Modify an untrained generator, on the CPU, before the first phase that trains it."""
        return

    def prepare_for_inference(self, generator: Generator) -> None:
        """Modify a trained generator before it is evaluated or stored in a bundle."""
        return

    def list_prediction_key_inputs(self) -> list[Any]:
        """Return the values that represent the effect of `prepare_for_inference` in the keys of predictions."""
        return []


def create_phase_builders(recipe: Recipe) -> dict[str, PhaseBuilder]:
    """Return the builders of the phases that `recipe` enables, in execution order."""
    builders = {}
    for phase in list_enabled_phases(recipe):
        builder_class = load_entry_point(phase.builder)
        builders[phase.name] = builder_class(phase.name, recipe)
    return builders
