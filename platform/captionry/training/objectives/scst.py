"""GAN/SCST: policy gradient on the reward lambda * D + (1 - lambda) * Q, alternating with discriminator updates."""

from typing import NamedTuple

import torch
from torch import Tensor

from captionry.config.sections import GanSettings
from captionry.encoders.features import Features
from captionry.models import Generator
from captionry.models.base import BatchMetadata
from captionry.rewards.weighted_sum import Reward
from captionry.training.objectives.base import LossOutput, Objective, TrainingContext, ValidationResult
from captionry.training.objectives.discriminator import DiscriminatorTrainer
from captionry.training.objectives.discriminator_inputs import DiscriminatorInputs
from captionry.training.objectives.rollouts import generate_rollouts
from captionry.training.optimizer import ScheduledOptimizer
from captionry.training.sampler import Batch
from captionry.training.validation import CiderValidation


class GanInputs(NamedTuple):
    features: Features
    metadata: BatchMetadata
    samples: Tensor  # [images, samples, length]
    advantages: Tensor  # [images, samples]
    rewards: dict[str, Tensor]  # "reward" and each of its terms, [images, samples]
    global_sample_count: int
    discriminator: DiscriminatorInputs | None  # None in a step without a discriminator update


class GanObjective(Objective[GanInputs]):
    phase = "gan"
    title = "GAN/SCST"
    selection_metric = "CIDEr"
    uses_dropout = False  # the log-probabilities must be those of the distribution that was sampled

    settings: GanSettings
    model: Generator

    def __init__(
        self,
        generator: Generator,
        discriminator_trainer: DiscriminatorTrainer | None,
        settings: GanSettings,
        training_context: TrainingContext,
        validation: CiderValidation,
    ) -> None:
        """`discriminator_trainer` is None if `gan.lambda` is 0."""
        self.model = generator.eval()
        self.settings = settings
        self.optimizers = [ScheduledOptimizer(generator, settings, training_context.dist_context)]
        self._discriminator_trainer = discriminator_trainer
        self._training_context = training_context
        self._validation = validation
        discriminator = None
        if discriminator_trainer:
            discriminator = discriminator_trainer.discriminator
            self.optimizers.append(discriminator_trainer.optimizer)
        self._reward = Reward(settings, training_context.train.captions, training_context.max_length, discriminator)

    def prepare_batch(self, batch: Batch) -> GanInputs:
        settings = self.settings
        has_greedy_baseline = settings.baseline == "greedy"
        include_greedy = has_greedy_baseline or self._discriminator_trainer is not None
        captions = generate_rollouts(
            self.model, batch, self._training_context, include_greedy=include_greedy, sample_count=settings.samples
        )
        samples = captions[:, -settings.samples :]

        scored_captions = captions if has_greedy_baseline else samples
        with self._training_context.autocast():
            rewards = self._reward(batch.images[batch.local_slice], batch.features, scored_captions)
        sample_rewards = {name: values[:, -settings.samples :] for name, values in rewards.items()}
        greedy_rewards = rewards["reward"][:, 0] if has_greedy_baseline else None

        discriminator_inputs = None
        if self._discriminator_trainer and batch.step % settings.discriminator_every == 0:
            # As in pre-training, the generated captions are the greedy one and one sample.
            discriminator_inputs = self._discriminator_trainer.prepare_batch(batch, captions[:, :2])
        return GanInputs(
            features=batch.features,
            metadata=batch.metadata,
            samples=samples,
            advantages=compute_advantages(sample_rewards["reward"], greedy_rewards),
            rewards=sample_rewards,
            global_sample_count=len(batch.images) * settings.samples,
            discriminator=discriminator_inputs,
        )

    def compute_loss(self, inputs: GanInputs) -> LossOutput:
        """Return the generator's policy-gradient loss, and the mean of the reward and of each of its terms."""
        with self._training_context.autocast():
            context = self.model.encode_training_inputs(inputs.features, inputs.metadata)
            log_probs = self.model.compute_log_probs(context, inputs.samples, as_decoded=True)
        loss = -(inputs.advantages * log_probs).sum() / inputs.global_sample_count
        metrics = {name: values.sum() / inputs.global_sample_count for name, values in inputs.rewards.items()}
        return LossOutput(loss, metrics)

    def optimize(self, inputs: GanInputs, progress_fraction: float) -> dict[str, Tensor]:
        """Update the generator, and then the discriminator if `inputs` has a batch for it."""
        metrics = super().optimize(inputs, progress_fraction)
        if self._discriminator_trainer and inputs.discriminator is not None:
            metrics["D_loss"] = self._discriminator_trainer.train_step(inputs.discriminator, progress_fraction)
        return metrics

    def validate(self) -> ValidationResult:
        metrics, captions = self._validation(self.model)
        if self._discriminator_trainer:
            metrics = metrics | self._discriminator_trainer.validate(self.model)
        return ValidationResult(metrics, captions)


def compute_advantages(rewards: Tensor, greedy_rewards: Tensor | None) -> Tensor:
    """Return `rewards` [images, samples] minus `greedy_rewards` [images], or else minus the leave-one-out mean."""
    if greedy_rewards is not None:
        return rewards - greedy_rewards[:, None]
    # A mean of pairwise differences is exactly zero when all rewards are equal.
    return torch.sum(rewards[:, :, None] - rewards[:, None, :], dim=2) / (rewards.shape[1] - 1)
