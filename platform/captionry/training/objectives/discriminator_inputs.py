"""The captions that the discriminator classifies: generated, real, and mismatched (a reference of another image)."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from captionry.encoders.features import Features
from captionry.text.tokenized import TokenizedCaptions
from captionry.text.vocabulary import PAD
from captionry.utils.devices import move_to_device


class DiscriminatorInputs(NamedTuple):
    features: Features
    captions: Tensor  # [images, 3 * count, length]: `count` generated, then as many real, then as many mismatched
    global_real_count: int  # the number of real captions over all workers


def sample_references(
    references: TokenizedCaptions, image_indices: np.ndarray, count: int, max_length: int, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return the real and the mismatched captions of `image_indices`, each [images, count, length]."""
    offsets = rng.integers(1, max(2, len(references)), (len(image_indices), count))
    other_indices = (image_indices[:, None] + offsets) % len(references)
    real = references.sample_in_vocabulary(image_indices, count, max_length, rng)
    mismatched = references.sample_in_vocabulary(other_indices.flatten(), 1, max_length, rng)
    return real, mismatched.view(len(image_indices), count, -1)


def concatenate_captions(*groups: Tensor) -> Tensor:
    """Concatenate groups [images, captions, length] along dimension 1, on the first one's device, padded minimally."""
    length = max(int((group != PAD).sum(-1).max()) for group in groups)
    padded_groups = [functional.pad(group, (0, length - group.shape[-1]), value=PAD) for group in groups]
    return torch.cat([move_to_device(group, groups[0].device) for group in padded_groups], dim=1)
