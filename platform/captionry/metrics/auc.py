"""The area under the ROC curve."""

import numpy as np


def compute_auc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """Return the probability that a score in `positives` exceeds one in `negatives`. A tie counts as one half."""
    sorted_negatives = np.sort(negatives)
    lower_counts = np.searchsorted(sorted_negatives, positives, "left")
    lower_or_equal_counts = np.searchsorted(sorted_negatives, positives, "right")
    return float((lower_counts + lower_or_equal_counts).mean() / (2 * len(negatives)))
