"""Discriminator training: the classification of real image-caption pairs against generated and mismatched ones."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from captionry.config.sections import DiscriminatorSettings, PhaseSettings
from captionry.decoding import rollout
from captionry.metrics.auc import compute_auc
from captionry.models import Generator
from captionry.models.discriminator import Discriminator
from captionry.training.objectives.base import LossOutput, Objective, TrainingContext, ValidationResult
from captionry.training.objectives.discriminator_inputs import (
    DiscriminatorInputs,
    concatenate_captions,
    sample_references,
)
from captionry.training.objectives.rollouts import generate_rollouts
from captionry.training.optimizer import ScheduledOptimizer
from captionry.training.sampler import Batch, iterate_eval_batches


class DiscriminatorTrainer:
    """The discriminator's loss, optimizer and validation, which pre-training and the GAN phase share."""

    def __init__(
        self, discriminator: Discriminator, settings: PhaseSettings, training_context: TrainingContext
    ) -> None:
        self.discriminator = discriminator
        self.optimizer = ScheduledOptimizer(discriminator, settings, training_context.dist_context)
        self._training_context = training_context

    def prepare_batch(self, batch: Batch, generated: Tensor) -> DiscriminatorInputs:
        """Add a real and a mismatched caption for each caption of `generated` [images, captions, length]."""
        count = generated.shape[1]
        references = self._training_context.train.captions
        max_length = self._training_context.max_length
        real, mismatched = sample_references(references, batch.images, count, max_length, batch.rng)
        captions = concatenate_captions(generated, real[batch.local_slice], mismatched[batch.local_slice])
        return DiscriminatorInputs(batch.features, captions, len(batch.images) * count)

    def compute_loss(self, inputs: DiscriminatorInputs) -> Tensor:
        """Return this worker's binary cross-entropy. Each of the two kinds of negative has half the weight."""
        with self._training_context.autocast():
            logits = self.discriminator(inputs.features, inputs.captions)
        generated_logits, real_logits, mismatched_logits = logits.float().chunk(3, dim=1)
        positive_losses = functional.softplus(-real_logits)
        negative_losses = (functional.softplus(generated_logits) + functional.softplus(mismatched_logits)) / 2
        return (positive_losses + negative_losses).sum() / inputs.global_real_count

    def train_step(self, inputs: DiscriminatorInputs, progress_fraction: float) -> Tensor:
        """Update the discriminator once, and return this worker's loss."""
        self.discriminator.train()
        loss = self.compute_loss(inputs)
        self.optimizer.backward(loss)
        self.optimizer.step(progress_fraction)
        return loss

    @torch.no_grad()
    def validate(self, generator: Generator) -> dict[str, float]:
        """Return the AUC of real pairs against mismatched ones, and against the greedy captions of `generator`."""
        split = self._training_context.val
        max_length = self._training_context.max_length
        dist_context = self._training_context.dist_context
        self.discriminator.eval()
        generator.eval()
        rng = np.random.default_rng(0)
        real, mismatched = sample_references(split.captions, np.arange(len(split)), 1, max_length, rng)
        local_logits = []
        for image_indices, features in iterate_eval_batches(split.features, dist_context):
            greedy = rollout(generator, generator.encode_inputs(features), max_length, greedy=True)
            captions = concatenate_captions(greedy, real[image_indices], mismatched[image_indices])
            local_logits += self.discriminator(features, captions).tolist()
        greedy_logits, real_logits, mismatched_logits = np.array(dist_context.all_gather_list(local_logits)).T
        return {
            "AUC_wrong": compute_auc(real_logits, mismatched_logits),
            "AUC_greedy": compute_auc(real_logits, greedy_logits),
        }


class DiscriminatorObjective(Objective[DiscriminatorInputs]):
    """Pre-trains the discriminator against the frozen MLE generator."""

    phase = "discriminator"
    title = "Discriminator"
    selection_metric = "AUC"

    def __init__(
        self,
        discriminator: Discriminator,
        generator: Generator,
        settings: DiscriminatorSettings,
        training_context: TrainingContext,
    ) -> None:
        self.model = discriminator
        self.settings = settings
        self._generator = generator.eval()
        self._training_context = training_context
        self._discriminator_trainer = DiscriminatorTrainer(discriminator, settings, training_context)
        self.optimizers = [self._discriminator_trainer.optimizer]

    def prepare_batch(self, batch: Batch) -> DiscriminatorInputs:
        # A discriminator that is trained on samples alone classifies generic greedy captions as real.
        generated = generate_rollouts(
            self._generator, batch, self._training_context, include_greedy=True, sample_count=1
        )
        return self._discriminator_trainer.prepare_batch(batch, generated)

    def compute_loss(self, inputs: DiscriminatorInputs) -> LossOutput:
        loss = self._discriminator_trainer.compute_loss(inputs)
        return LossOutput(loss, {"loss": loss})

    def validate(self) -> ValidationResult:
        metrics = self._discriminator_trainer.validate(self._generator)
        return ValidationResult({"AUC": sum(metrics.values()) / len(metrics), **metrics})
