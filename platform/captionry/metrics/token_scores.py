"""Batched CIDEr-D and BLEU-4 on token ids. The tests check both against pycocoevalcap.

Captions are [images, captions, length] and references are [images, references, length], both padded with PAD. Every
other id counts as a word, including END. A reference that is all PAD is absent. Scores are on the captions' device.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from captionry.config.sections import MAX_CAPTION_LENGTH
from captionry.metrics.ngrams import MAX_ORDER, NgramCounts, NgramLookupTable, find_run_starts
from captionry.utils.devices import move_to_device

_LENGTH_SIGMA = 6.0
_CIDER_SCALE = 10
_MIN_NORM = 1e-9


class CiderD:
    def __init__(self, corpus: Iterable[Tensor]) -> None:
        """Count document frequencies over `corpus`, which yields batches of references."""
        image_count = 0
        hash_batches = []
        for references in corpus:
            image_count += len(references)
            ngrams = NgramCounts(references.numpy())
            hash_batches.append(ngrams.hashes[ngrams.group_starts])
        hashes = np.concatenate(hash_batches)
        hash_batches.clear()  # reduces peak memory
        hashes.sort()
        starts = find_run_starts(hashes)
        frequencies = np.diff(starts, append=len(hashes))
        # An n-gram with frequency 1 has the same IDF as an unseen one, so it needs no entry.
        is_stored = frequencies > 1
        idf = np.log(image_count / frequencies[is_stored])
        self._idf = NgramLookupTable(hashes[starts[is_stored]], idf, default=math.log(image_count))

    def __call__(self, captions: Tensor, references: Tensor) -> Tensor:
        """Return the scores [images, captions], from 0 to 10."""
        caption_count = captions.shape[1]
        ngrams = NgramCounts(captions.cpu().numpy(), references.numpy())
        idf = self._idf[ngrams.hashes]
        vector_indices = _get_vector_indices(ngrams)
        norms = _compute_norms(vector_indices, ngrams.counts * idf)

        caption_entries, reference_entries = ngrams.find_matches(caption_count)
        reference_counts = ngrams.counts[reference_entries]
        clipped_counts = np.minimum(ngrams.counts[caption_entries], reference_counts)
        products = clipped_counts * reference_counts * idf[caption_entries] ** 2
        lengths = ngrams.lengths.ravel()
        caption_indices = ngrams.sentence_indices[caption_entries]
        reference_indices = ngrams.sentence_indices[reference_entries]
        penalties = _compute_length_penalty(lengths[caption_indices] - lengths[reference_indices])
        norm_products = norms[vector_indices[caption_entries]] * norms[vector_indices[reference_entries]]

        similarities = np.bincount(caption_indices, products * penalties / norm_products, len(lengths))
        similarities = similarities.reshape(ngrams.lengths.shape)[:, :caption_count]
        references_per_image = (ngrams.lengths[:, caption_count:] > 0).sum(1, keepdims=True)
        return _convert_to_tensor(_CIDER_SCALE / MAX_ORDER * similarities / references_per_image, captions.device)

    def compute_pairwise_scores(self, captions: np.ndarray, references: np.ndarray | None = None) -> np.ndarray:
        """Score each of `captions` [captions, length] against each single reference: [captions, references].

        If `references` is None, the captions are scored against each other, and the diagonal is undefined.
        """
        if references is None:
            ngrams = NgramCounts(captions[None])
            reference_slice = slice(None)
        else:
            ngrams = NgramCounts(captions[None], references[None])
            reference_slice = slice(len(captions), None)
        caption_slice = slice(len(captions))
        idf = self._idf[ngrams.hashes]
        vector_indices = _get_vector_indices(ngrams)
        normalized_idf = idf / _compute_norms(vector_indices, ngrams.counts * idf)[vector_indices]

        # Each count is encoded in unary, with one column for each occurrence. The dot product of two such encodings is
        # the smaller count, so count clipping becomes a matrix product. N-grams of a single sentence are skipped.
        group_sizes = np.diff(ngrams.group_starts, append=len(idf))
        shared_entries = np.flatnonzero(np.repeat(group_sizes > 1, group_sizes))
        counts = ngrams.counts[shared_entries]
        entries = np.repeat(shared_entries, counts)
        occurrences = np.arange(len(entries)) - np.repeat(np.cumsum(counts) - counts, counts)
        keys, columns = np.unique(ngrams.hashes[entries] * MAX_CAPTION_LENGTH + occurrences, return_inverse=True)
        rows = ngrams.sentence_indices[entries]
        caption_vectors, reference_vectors = np.zeros((2, ngrams.lengths.size, len(keys)), np.float32)
        caption_vectors[rows, columns] = normalized_idf[entries]
        reference_vectors[rows, columns] = normalized_idf[entries] * ngrams.counts[entries]

        # Unlike NumPy's, PyTorch's matrix product respects this worker's thread limit.
        with torch.autocast("cpu", enabled=False):
            caption_matrix = torch.from_numpy(caption_vectors[caption_slice])
            reference_matrix = torch.from_numpy(reference_vectors[reference_slice])
            similarities = (caption_matrix @ reference_matrix.T).numpy()
        lengths = ngrams.lengths[0]
        penalties = _compute_length_penalty(lengths[caption_slice, None] - lengths[reference_slice])
        return _CIDER_SCALE / MAX_ORDER * similarities * penalties


def compute_bleu(captions: Tensor, references: Tensor) -> Tensor:
    """Return each caption's BLEU-4 [images, captions], with pycocoevalcap's epsilons and closest reference length."""
    caption_count = captions.shape[1]
    ngrams = NgramCounts(captions.cpu().numpy(), references.numpy())
    caption_entries, reference_entries = ngrams.find_matches(caption_count)
    max_reference_counts = np.zeros_like(ngrams.counts)
    np.maximum.at(max_reference_counts, caption_entries, ngrams.counts[reference_entries])
    clipped_counts = np.minimum(ngrams.counts, max_reference_counts)
    match_counts = np.bincount(_get_vector_indices(ngrams), clipped_counts, ngrams.lengths.size * MAX_ORDER)
    match_counts = match_counts.reshape(*ngrams.lengths.shape, MAX_ORDER)[:, :caption_count]

    lengths = ngrams.lengths[:, :caption_count, None]
    ngram_counts = (lengths - np.arange(MAX_ORDER)).clip(min=0)
    log_precision = np.log((match_counts + 1e-15) / (ngram_counts + 1e-9)).mean(-1)

    reference_lengths = ngrams.lengths[:, None, caption_count:]
    distances = abs(reference_lengths - lengths) + 0.5 * (reference_lengths > lengths)  # a tie selects the shorter one
    closest_indices = np.where(reference_lengths == 0, np.inf, distances).argmin(-1)
    length_ratio = np.take_along_axis(reference_lengths[:, 0], closest_indices, axis=1) / (lengths[..., 0] + 1e-15)
    log_brevity_penalty = (1 - length_ratio).clip(max=0)
    return _convert_to_tensor(np.exp(log_precision + log_brevity_penalty), captions.device)


def _get_vector_indices(ngrams: NgramCounts) -> np.ndarray:
    """Return the index [entries] of each entry's count vector. Each sentence has one vector for each n-gram order."""
    return ngrams.sentence_indices * MAX_ORDER + ngrams.orders


def _compute_norms(vector_indices: np.ndarray, components: np.ndarray) -> np.ndarray:
    return np.sqrt(np.bincount(vector_indices, components**2)).clip(min=_MIN_NORM)


def _compute_length_penalty(length_differences: np.ndarray) -> np.ndarray:
    return np.exp(length_differences**2 / (-2 * _LENGTH_SIGMA**2))


def _convert_to_tensor(scores: np.ndarray, device: torch.device) -> Tensor:
    return move_to_device(torch.from_numpy(scores).float(), device)
