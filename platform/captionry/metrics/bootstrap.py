"""Confidence intervals and significance tests over the images of a split. They exclude variance between seeds."""

from collections.abc import Iterator

import numpy as np

from captionry.metrics.image_statistics import PerImageStatistics, compute_corpus_scores

_RESAMPLE_COUNT = 2000
_PERMUTATION_COUNT = 9999
_INTERVAL_QUANTILES = (0.025, 0.975)
_MAX_CHUNK_ELEMENTS = 2**22
_TIE_TOLERANCE = 1e-12

Interval = list[float]


def compute_intervals(statistics: PerImageStatistics) -> dict[str, Interval]:
    """Return each metric's 95% percentile interval from a bootstrap over images."""
    (resampled_scores,) = _compute_bootstrap_scores(statistics)
    return {name: np.quantile(values, _INTERVAL_QUANTILES).tolist() for name, values in resampled_scores.items()}


def run_paired_test(first: PerImageStatistics, second: PerImageStatistics) -> dict[str, dict[str, float | Interval]]:
    """Return, for each metric, both scores, `second` minus `first`, its paired 95% interval and a two-sided p-value.

    The p-value comes from a permutation test that swaps the two systems' captions of each image with probability 0.5.
    """
    permuted_differences = _compute_permuted_differences(first, second)
    first_resampled, second_resampled = _compute_bootstrap_scores(first, second)
    second_scores = second.compute_scores()
    results: dict[str, dict[str, float | Interval]] = {}
    for name, first_score in first.compute_scores().items():
        difference = second_scores[name] - first_score
        is_as_extreme = abs(permuted_differences[name]) >= abs(difference) - _TIE_TOLERANCE
        results[name] = {
            "first": first_score,
            "second": second_scores[name],
            "difference": difference,
            "interval": np.quantile(second_resampled[name] - first_resampled[name], _INTERVAL_QUANTILES).tolist(),
            "p": (1 + int(is_as_extreme.sum())) / (1 + _PERMUTATION_COUNT),
        }
    return results


def _compute_permuted_differences(first: PerImageStatistics, second: PerImageStatistics) -> dict[str, np.ndarray]:
    """Return each metric's difference, `second` minus `first`, under random permutations: [permutations]."""
    rng = np.random.default_rng(0)
    row_differences = second.rows - first.rows
    image_count = len(row_differences)
    chunks = []
    for chunk_size in _iterate_chunk_sizes(_PERMUTATION_COUNT, image_count):
        is_swapped = rng.random((chunk_size, image_count)) < 0.5
        chunks.append(is_swapped @ row_differences)
    sum_changes = np.concatenate(chunks)
    first_scores = compute_corpus_scores(first.rows.sum(0) + sum_changes)
    second_scores = compute_corpus_scores(second.rows.sum(0) - sum_changes)
    return {name: second_scores[name] - first_scores[name] for name in first_scores}


def _compute_bootstrap_scores(*systems: PerImageStatistics) -> list[dict[str, np.ndarray]]:
    """Return each system's scores [resamples]. All systems are scored on the same resamples."""
    rng = np.random.default_rng(0)
    rows = np.hstack([system.rows for system in systems])
    image_count = len(rows)
    chunks = []
    for chunk_size in _iterate_chunk_sizes(_RESAMPLE_COUNT, image_count):
        multiplicities = rng.multinomial(image_count, [1 / image_count] * image_count, chunk_size)
        chunks.append(multiplicities @ rows)
    return [compute_corpus_scores(sums) for sums in np.hsplit(np.concatenate(chunks), len(systems))]


def _iterate_chunk_sizes(total: int, image_count: int) -> Iterator[int]:
    """Yield sizes that sum to `total`, limiting an array [size, image_count] to `_MAX_CHUNK_ELEMENTS`."""
    max_size = max(1, _MAX_CHUNK_ELEMENTS // image_count)
    for start in range(0, total, max_size):
        yield min(max_size, total - start)
