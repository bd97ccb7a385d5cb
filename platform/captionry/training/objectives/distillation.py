"""Data-free distillation from the initial model, which limits forgetting when a run fine-tunes on few images.

The initial model's training data is unavailable, so random features with that data's mean and variance replace it. The
teacher captions them with varied objects and scenes, and the student is trained to match its token distributions.
"""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from captionry.decoding import rollout
from captionry.encoders.features import Features, FeatureShape
from captionry.models import Generator
from captionry.models.base import Context, shift_tokens_right
from captionry.text.vocabulary import PAD
from captionry.training.objectives.base import TrainingContext

_SYNTHETIC_IMAGE_COUNT = 32  # per step, over all workers


class DistillationInputs(NamedTuple):
    features: Features  # synthetic
    captions: Tensor  # [images, 1, length]: the teacher's greedy captions
    teacher_log_probs: Tensor  # [rows, vocabulary]
    token_weights: Tensor  # [rows]; they sum to 1 over each caption


class Distillation:
    def __init__(self, teacher: Generator, shape: FeatureShape, training_context: TrainingContext) -> None:
        """Store a frozen copy of `teacher`, so that the caller can continue to train the original."""
        self._teacher = copy.deepcopy(teacher).eval().requires_grad_(False)
        self._shape = shape
        self._training_context = training_context
        self._global_image_count = max(_SYNTHETIC_IMAGE_COUNT, training_context.dist_context.world_size)

    @torch.no_grad()
    def prepare_batch(self, rng: np.random.Generator) -> DistillationInputs:
        """Sample this worker's synthetic features, and run the teacher on them."""
        features = self._sample_features(rng)
        with self._training_context.autocast():
            context = self._teacher.encode_inputs(features)
            captions = rollout(self._teacher, context, self._training_context.max_length, greedy=True)
            teacher_log_probs, positions = _compute_token_distributions(self._teacher, context, captions)
        is_token = captions != PAD
        token_weights = (is_token / is_token.sum(-1, keepdim=True)).flatten()[positions]
        return DistillationInputs(features, captions, teacher_log_probs, token_weights)

    def compute_loss(self, student: Generator, inputs: DistillationInputs) -> Tensor:
        """Return this worker's part of KL(teacher || student), averaged over each caption's tokens, then the images.

        The student runs without dropout, like the teacher, and is then returned to its previous mode.
        """
        was_training = student.training
        student.eval()
        with self._training_context.autocast():
            context = student.encode_inputs(inputs.features)
            student_log_probs, _ = _compute_token_distributions(student, context, inputs.captions)
        student.train(was_training)
        divergences = functional.kl_div(student_log_probs, inputs.teacher_log_probs, reduction="none", log_target=True)
        return (divergences.sum(-1) * inputs.token_weights).sum() / self._global_image_count

    def _sample_features(self, rng: np.random.Generator) -> Features:
        """Sample this worker's features. The cells of an image share half of their variance, as in a photograph."""
        shape = self._shape
        pooled = self._sample_normal(rng, shape.pooled)
        cell_noise = self._sample_normal(rng, shape.cells, shape.cell_width)
        image_noise = self._sample_normal(rng, 1, shape.cell_width)
        grid = (cell_noise + image_noise) * 0.5**0.5
        return self._teacher.standardize.invert(Features(pooled, grid))

    def _sample_normal(self, rng: np.random.Generator, *size: int) -> Tensor:
        """Draw standard normal values for the global batch, and return this worker's slice [images, *size]."""
        dist_context = self._training_context.dist_context
        values = rng.standard_normal((self._global_image_count, *size), np.float32)
        local_slice = dist_context.get_local_slice(self._global_image_count)
        return torch.from_numpy(values[local_slice]).to(dist_context.device)


def _compute_token_distributions(generator: Generator, context: Context, captions: Tensor) -> tuple[Tensor, Tensor]:
    """Return log-probabilities [rows, vocabulary], and each row's flat index into `captions` [images, 1, length]."""
    owners = torch.where(captions != PAD, 0, -1)
    logits, positions = generator(context, shift_tokens_right(captions), owners)
    return logits.float().log_softmax(-1), positions
