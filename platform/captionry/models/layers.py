"""Layers that process an encoder's features, and the base class of the models that are trained on them."""

import math

import torch
from torch import Tensor, nn

from captionry.encoders.features import Features, FeatureShape

# The constants of the Park-Miller random number generator.
_PARK_MILLER_MULTIPLIER = 48271
_PARK_MILLER_MODULUS = 2**31 - 1


class Standardize(nn.Module):
    """Scales each feature to zero mean and unit variance, so that one learning rate suits every encoder."""

    pooled: Tensor  # [2, pooled width]: the mean, then the scale
    grid: Tensor  # [2, cell width]: the mean, then the scale

    def __init__(self, shape: FeatureShape) -> None:
        super().__init__()
        self.register_buffer("pooled", torch.stack([torch.zeros(shape.pooled), torch.ones(shape.pooled)]))
        self.register_buffer("grid", torch.stack([torch.zeros(shape.cell_width), torch.ones(shape.cell_width)]))

    def fit(self, sample: Features) -> None:
        """Estimate the statistics from `sample`. All grid cells share one set."""
        self.pooled.copy_(_compute_statistics(sample.pooled))
        self.grid.copy_(_compute_statistics(sample.grid.flatten(0, 1)))

    def forward(self, values: Tensor, buffer_name: str) -> Tensor:
        """Standardize `values` [..., width] with the statistics in `buffer_name`, which is "pooled" or "grid"."""
        mean, scale = self.get_buffer(buffer_name)
        return (values - mean) * scale

    def invert(self, standardized: Features) -> Features:
        """Return the features whose standardized values are `standardized`."""
        pooled = standardized.pooled / self.pooled[1] + self.pooled[0]
        grid = standardized.grid / self.grid[1] + self.grid[0]
        return Features(pooled, grid)


class FeatureModel(nn.Module):
    """A model that is trained on an encoder's features. The pipeline fits `standardize` before training."""

    def __init__(self, shape: FeatureShape) -> None:
        super().__init__()
        self.standardize = Standardize(shape)
        # Maps a parameter's name to the indices of the rows that the optimizer must not update.
        self.frozen_rows: dict[str, Tensor] = {}


class CellDropout(nn.Module):
    """Selects a subset of each image's grid cells.

    The subset is a function of the image's random draw, so SCST scores a caption with the cells it was sampled with.
    """

    multiplier_powers: Tensor  # [cells]

    def __init__(self, rate: float, cell_count: int) -> None:
        super().__init__()
        self.kept_count = math.ceil(cell_count * (1 - rate))
        self.is_enabled = self.kept_count < cell_count
        powers = [pow(_PARK_MILLER_MULTIPLIER, 1 + index, _PARK_MILLER_MODULUS) for index in range(cell_count)]
        self.register_buffer("multiplier_powers", torch.tensor(powers), persistent=False)

    def forward(self, draws: Tensor) -> Tensor:
        """Map `draws` [images], uniform in [0, 1), to the indices of the kept cells, [images, kept_count]."""
        seeds = (draws * 2**24).long() + 1
        sort_keys = seeds[:, None] * self.multiplier_powers % _PARK_MILLER_MODULUS
        return sort_keys.argsort(1)[:, : self.kept_count]


def _compute_statistics(values: Tensor) -> Tensor:
    """Return the mean and the scale, [2, width], of the columns of `values` [rows, width]."""
    variance, mean = torch.var_mean(values.double(), dim=0, correction=0)
    # The variance floor bounds the scale of a feature that is nearly constant in the sample.
    scale = (variance + 0.1 * variance.median() + 1e-6).rsqrt()
    return torch.stack([mean, scale])
