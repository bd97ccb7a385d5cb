"""Maximum likelihood estimation: the cross-entropy of the reference captions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from captionry.config.sections import MleSettings
from captionry.decoding.sampling import sample
from captionry.encoders.features import Features
from captionry.models import Generator
from captionry.models.base import BatchMetadata, Context, State, mask_special_tokens_, shift_tokens_right
from captionry.text.vocabulary import PAD
from captionry.training.objectives.base import LossOutput, Objective, TrainingContext, ValidationResult
from captionry.training.objectives.distillation import Distillation, DistillationInputs
from captionry.training.optimizer import ScheduledOptimizer
from captionry.training.sampler import Batch
from captionry.training.validation import CiderValidation
from captionry.utils.devices import move_to_device


class MleInputs(NamedTuple):
    features: Features
    metadata: BatchMetadata
    captions: Tensor  # [images, captions, length]: the targets
    input_ids: Tensor | None  # the same shape, from scheduled sampling; None selects teacher forcing
    global_token_count: int
    distillation: DistillationInputs | None


class MleObjective(Objective[MleInputs]):
    phase = "mle"
    title = "MLE"
    selection_metric = "CIDEr"

    settings: MleSettings
    model: Generator

    def __init__(
        self,
        generator: Generator,
        settings: MleSettings,
        training_context: TrainingContext,
        validation: CiderValidation,
    ) -> None:
        self.model = generator
        self.settings = settings
        self.optimizers = [ScheduledOptimizer(generator, settings, training_context.dist_context, settings.optimizer)]
        self._training_context = training_context
        self._validation = validation
        self._distillation = None
        if settings.distillation_weight:
            self._distillation = Distillation(generator, training_context.train.features.shape, training_context)

    def prepare_batch(self, batch: Batch) -> MleInputs:
        training_context = self._training_context
        global_captions = training_context.train.captions.sample_targets(
            batch.images, self.settings.captions_per_image, training_context.max_length, batch.rng
        )
        captions = move_to_device(global_captions[batch.local_slice], training_context.dist_context.device)
        return MleInputs(
            features=batch.features,
            metadata=batch.metadata,
            captions=captions,
            input_ids=self._sample_input_ids(batch, captions),
            global_token_count=int((global_captions != PAD).sum()),
            distillation=self._distillation.prepare_batch(batch.rng) if self._distillation else None,
        )

    def compute_loss(self, inputs: MleInputs) -> LossOutput:
        with self._training_context.autocast():
            context = self.model.encode_training_inputs(inputs.features, inputs.metadata)
            log_probs = self.model.compute_log_probs(context, inputs.captions, inputs=inputs.input_ids)
        caption_counts = (inputs.captions[..., 0] != PAD).sum(1)
        auxiliary_loss = (self.model.compute_auxiliary_loss(context) * caption_counts).sum()
        loss = (auxiliary_loss - log_probs.sum()) / inputs.global_token_count
        if self._distillation is None or inputs.distillation is None:
            return LossOutput(loss, {"loss": loss})
        divergence = self._distillation.compute_loss(self.model, inputs.distillation)
        return LossOutput(loss + self.settings.distillation_weight * divergence, {"loss": loss, "KL": divergence})

    def validate(self) -> ValidationResult:
        return self._validation(self.model)

    @torch.no_grad()
    def _sample_input_ids(self, batch: Batch, captions: Tensor) -> Tensor | None:
        """Return the inputs for `captions` [images, captions, length], or None while scheduled sampling is inactive."""
        probability = self.settings.scheduled_sampling
        if not probability or batch.progress_fraction < self.settings.scheduled_sampling_start:
            return None
        global_draws = batch.rng.random((2, len(batch.images), *captions.shape[1:]), np.float32)
        draws = torch.from_numpy(global_draws[:, batch.local_slice])
        replacement_draws, token_draws = move_to_device(draws, captions.device)
        self.model.eval()
        with self._training_context.autocast():
            context = self.model.encode_training_inputs(batch.features, batch.metadata)
            return apply_scheduled_sampling(self.model, context, captions, replacement_draws < probability, token_draws)


def apply_scheduled_sampling(
    generator: Generator, context: Context, captions: Tensor, is_replaced: Tensor, draws: Tensor
) -> Tensor:
    """Return the input ids for scheduled sampling (Bengio et al. 2015). All tensors are [images, captions, length].

    Where `is_replaced` is true, the input is a token that `generator` samples, conditioned on the preceding inputs.
    """
    input_ids = shift_tokens_right(captions)
    is_replaced = is_replaced & (captions != PAD)
    state: State = []
    for position in range(1, captions.shape[-1]):
        logits, state = generator.decode_step(context, state, input_ids[..., position - 1])
        mask = is_replaced[..., position]
        # The caption continues after this input, so END is masked, as it is for a first token.
        masked_logits = mask_special_tokens_(logits[mask].float(), is_first=True)
        input_ids[..., position][mask] = sample(masked_logits, draws[..., position][mask])
    return input_ids
