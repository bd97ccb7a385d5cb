"""The table of training phases. It is the only definition of their names and order.

To add a phase, write a `captionry.pipeline.phase_builder.PhaseBuilder` and register it at the end of this module.
"""

from collections.abc import Callable
from dataclasses import dataclass

from captionry.config.entry_points import EntryPoint
from captionry.config.sections import PhaseSettings
from captionry.recipe.schema import Recipe


@dataclass(frozen=True)
class PhaseSpec:
    name: str  # also names its recipe section and its stage, and seeds its random numbers
    title: str
    trains_generator: bool
    is_enabled: Callable[[Recipe], bool]
    builder: EntryPoint  # a subclass of `PhaseBuilder`

    def get_settings(self, recipe: Recipe) -> PhaseSettings:
        return getattr(recipe, self.name)


PHASES: dict[str, PhaseSpec] = {}  # in execution order


def register_phase(phase: PhaseSpec, default_settings: PhaseSettings | None = None, before: str | None = None) -> None:
    """Add `phase` to the table, ahead of the phase named `before`, or else at the end.

    `default_settings` becomes the recipe section of a phase that `Recipe` does not declare. It must disable the phase:
    cache keys and stored recipes omit a section that equals its default.
    """
    if phase.name in PHASES:
        raise ValueError(f"A phase named '{phase.name}' is already registered.")
    if before is not None and before not in PHASES:
        raise ValueError(f"before must be one of {list(PHASES)}; got '{before}'.")
    if default_settings is not None:
        if phase.is_enabled(Recipe().model_copy(update={phase.name: default_settings})):
            raise ValueError(f"default_settings must disable the phase '{phase.name}'; got {default_settings!r}.")
        Recipe.add_section(phase.name, default_settings)
    elif phase.name not in Recipe.model_fields:
        raise ValueError(f"Recipe has no section '{phase.name}', so the phase requires default_settings.")

    ordered_phases = list(PHASES.values())
    index = len(PHASES) if before is None else list(PHASES).index(before)
    ordered_phases.insert(index, phase)
    PHASES.clear()
    PHASES.update({spec.name: spec for spec in ordered_phases})


def list_enabled_phases(recipe: Recipe) -> list[PhaseSpec]:
    return [phase for phase in PHASES.values() if phase.is_enabled(recipe)]


register_phase(
    PhaseSpec(
        name="attributes",
        title="Attributes",
        trains_generator=False,
        is_enabled=lambda recipe: recipe.generator.kind == "text-guided",
        builder="captionry.pipeline.text_guided:AttributePhaseBuilder",
    )
)
register_phase(
    PhaseSpec(
        name="mle",
        title="MLE",
        trains_generator=True,
        is_enabled=lambda recipe: True,
        builder="captionry.pipeline.standard_phases:MlePhaseBuilder",
    )
)
register_phase(
    PhaseSpec(
        name="discriminator",
        title="Discriminator",
        trains_generator=False,
        is_enabled=lambda recipe: recipe.gan.epochs > 0 and recipe.gan.lambda_ > 0,
        builder="captionry.pipeline.standard_phases:DiscriminatorPhaseBuilder",
    )
)
register_phase(
    PhaseSpec(
        name="gan",
        title="GAN/SCST",
        trains_generator=True,
        is_enabled=lambda recipe: recipe.gan.epochs > 0,
        builder="captionry.pipeline.standard_phases:GanPhaseBuilder",
    )
)
