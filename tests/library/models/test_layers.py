"""Tests the dropout layers."""

import pytest
import torch

from captionry.models.base import BatchMetadata
from captionry.models.cpu_kernels import Dropout
from captionry.models.layers import CellDropout
from support.factories import build_random_features, build_toy_generator


def test_dropout_matches_rate_and_preserves_mean():
    torch.manual_seed(0)
    values = Dropout(0.25)(torch.ones(100_001, 8))
    torch.testing.assert_close((values == 0).float().mean(0), torch.full((8,), 0.25), atol=0.01, rtol=0)
    assert values.mean() == pytest.approx(1, abs=0.01)


def test_cell_dropout_is_uniform_over_cells_and_pairs():
    draws = torch.rand(20_000, generator=torch.Generator().manual_seed(0))
    cell_indices = CellDropout(0.5, 49)(draws)
    keep_mask = torch.zeros(len(draws), 49).scatter_(1, cell_indices, 1)
    expected = torch.full((49, 49), 25 / 49 * 24 / 48).fill_diagonal_(25 / 49)
    torch.testing.assert_close(keep_mask.T @ keep_mask / len(draws), expected, atol=0.02, rtol=0)


def test_cell_dropout_is_determined_by_draws_and_preserves_positions():
    generator = build_toy_generator("transformer", 9, cell_dropout=0.5).eval()
    features = build_random_features(6)
    metadata = BatchMetadata(torch.arange(6), torch.rand(6))
    full_context = generator.encode_inputs(features)[0]
    cell_indices = generator.cell_dropout(metadata.draws)
    assert full_context.shape[1] == 5
    assert cell_indices.shape[1] == 2
    kept_cells = full_context[:, 1:].take_along_dim(cell_indices[..., None], 1)
    expected = torch.cat([full_context[:, :1], kept_cells], 1)
    torch.testing.assert_close(generator.encode_training_inputs(features, metadata)[0], expected)
