"""Caption generation for the images of a training batch."""

import numpy as np
import torch
from torch import Tensor

from captionry.decoding import rollout
from captionry.models import Generator
from captionry.training.objectives.base import TrainingContext
from captionry.training.sampler import Batch


@torch.no_grad()
def generate_rollouts(
    generator: Generator, batch: Batch, training_context: TrainingContext, *, include_greedy: bool, sample_count: int
) -> Tensor:
    """Return this worker's captions [images, captions, length]: the greedy one if requested, then the samples."""
    max_length = training_context.max_length
    global_draws = batch.rng.random((len(batch.images), sample_count, max_length), np.float32)
    draws = torch.from_numpy(global_draws[batch.local_slice])
    with training_context.autocast():
        context = generator.encode_training_inputs(batch.features, batch.metadata)
        return rollout(generator, context, max_length, greedy=include_greedy, draws=draws)
