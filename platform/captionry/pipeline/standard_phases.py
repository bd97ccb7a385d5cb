"""The builders of the phases that apply to every generator: MLE, discriminator pre-training and GAN/SCST."""

from typing import Any

from captionry.models.discriminator import Discriminator
from captionry.pipeline.context import PhaseContext
from captionry.pipeline.phase_builder import PhaseBuilder
from captionry.training.objectives.base import Objective
from captionry.training.objectives.discriminator import DiscriminatorObjective, DiscriminatorTrainer
from captionry.training.objectives.mle import MleObjective
from captionry.training.objectives.scst import GanObjective

_WORD_REWARD_MARKER = "word-reward"  # in the key of a GAN phase with subwords, whose reward counts whole words


class MlePhaseBuilder(PhaseBuilder):
    def build_objective(self, context: PhaseContext) -> Objective:
        generator = context.load_input_generator(self.name)
        return MleObjective(generator, self.recipe.mle, context.training_context, context.cider_validation)


class DiscriminatorPhaseBuilder(PhaseBuilder):
    def build_objective(self, context: PhaseContext) -> Objective:
        plan = context.plan
        settings = self.recipe.discriminator
        generator = context.load_input_generator(self.name)
        discriminator = context.create_model(Discriminator, settings, plan.shape, len(plan.vocabulary))
        return DiscriminatorObjective(discriminator.to(context.device), generator, settings, context.training_context)


class GanPhaseBuilder(PhaseBuilder):
    def build_objective(self, context: PhaseContext) -> Objective:
        generator = context.load_input_generator(self.name)
        discriminator_trainer = self._build_discriminator_trainer(context) if self.recipe.gan.lambda_ else None
        return GanObjective(
            generator, discriminator_trainer, self.recipe.gan, context.training_context, context.cider_validation
        )

    def list_extra_key_inputs(self) -> list[Any]:
        return [_WORD_REWARD_MARKER] if self.recipe.text.vocabulary == "subwords" else []

    def _build_discriminator_trainer(self, context: PhaseContext) -> DiscriminatorTrainer:
        learning_rate = self.recipe.gan.discriminator_learning_rate
        settings = self.recipe.discriminator.model_copy(update={"learning_rate": learning_rate})
        discriminator = context.plan.load_discriminator().to(context.device)
        return DiscriminatorTrainer(discriminator, settings, context.training_context)
