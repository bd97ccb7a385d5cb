"""The output of an image encoder, which is the input of every generator and discriminator."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from captionry.utils.devices import move_to_device


class FeatureShape(NamedTuple):
    """The dimensions of one image's `Features`. The field names are keys in `bundle.json`."""

    pooled: int
    cells: int
    cell_width: int

    @property
    def values(self) -> int:
        """The number of values for one image."""
        return self.pooled + self.cells * self.cell_width


class Features(NamedTuple):
    pooled: Tensor  # [images, pooled]
    grid: Tensor  # [images, cells, cell_width], with the cells in row-major order

    @classmethod
    def concatenate(cls, parts: list[Features]) -> Features:
        return cls(torch.cat([part.pooled for part in parts]), torch.cat([part.grid for part in parts]))

    @classmethod
    def from_flat(cls, flat: Tensor, shape: FeatureShape) -> Features:
        """Return views of `flat`, [images, pooled + cells * cell_width]."""
        pooled = flat[:, : shape.pooled]
        grid = flat[:, shape.pooled :].unflatten(1, (shape.cells, shape.cell_width))
        return cls(pooled, grid)

    def to_flat(self) -> Tensor:
        """Return one row for each image, [images, pooled + cells * cell_width]."""
        return torch.cat([self.pooled, self.grid.flatten(1)], dim=1)

    @property
    def shape(self) -> FeatureShape:
        return FeatureShape(self.pooled.shape[1], self.grid.shape[1], self.grid.shape[2])

    def to(self, device: torch.device) -> Features:
        return Features(move_to_device(self.pooled, device), move_to_device(self.grid, device))
