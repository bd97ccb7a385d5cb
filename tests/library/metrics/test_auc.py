import numpy as np

from captionry.metrics.auc import compute_auc


def test_auc_counts_ties_as_half():
    assert compute_auc(np.array([1.0, 3.0]), np.array([0.0, 1.0])) == 3.5 / 4
