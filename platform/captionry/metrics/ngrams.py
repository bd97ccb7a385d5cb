"""Counting and matching the n-grams of a whole batch with one sort.

An n-gram is identified by a 43-bit hash: 41 bits from its token ids, then 2 bits for its order. Appending the index of
its sentence gives one integer key, so sorting makes the occurrences of an n-gram within an image adjacent.
"""

import numpy as np

from captionry.text.vocabulary import PAD
from captionry.utils.errors import CaptionryError

MAX_ORDER = 4

_HASH_MULTIPLIER = np.uint64(0x2545F4914F6CDD1D)  # products wrap modulo 2**64
_TOKEN_HASH_BITS = 41
_ORDER_BITS = 2
_HASH_BITS = _TOKEN_HASH_BITS + _ORDER_BITS
_SENTENCE_BITS = 20


class NgramCounts:
    """Has one entry for each distinct n-gram of each sentence, sorted by n-gram, then image, then sentence.

    A group is the run of entries of one n-gram in one image.
    """

    def __init__(self, *batches: np.ndarray) -> None:
        """Each of `batches` has token ids [images, sentences, length]. They are concatenated along the sentences."""
        self.lengths = np.concatenate([(batch != PAD).sum(-1) for batch in batches], axis=1)  # [images, sentences]
        if self.lengths.size > 2**_SENTENCE_BITS:
            raise CaptionryError(
                f"A batch can have at most {2**_SENTENCE_BITS:,} captions; got {self.lengths.size:,}. Lower batch_size."
            )
        token_ids = np.concatenate([batch.reshape(len(batch), -1) for batch in batches], axis=1)
        token_ids = token_ids[token_ids != PAD].astype(np.uint64)
        keys = _compute_sorted_keys(token_ids, np.repeat(np.arange(self.lengths.size), self.lengths.ravel()))

        starts = find_run_starts(keys)
        self.counts = np.diff(starts, append=len(keys))  # [entries], like the following arrays
        keys = keys[starts]
        self.hashes = keys >> _SENTENCE_BITS
        self.sentence_indices = keys & (2**_SENTENCE_BITS - 1)  # into the flattened `lengths`
        self.orders = self.hashes & (2**_ORDER_BITS - 1)  # n - 1
        sentences_per_image = self.lengths.shape[1]
        image_indices = self.sentence_indices // sentences_per_image
        self._indices_in_image = self.sentence_indices - image_indices * sentences_per_image  # faster than `%`
        self.group_starts = find_run_starts(keys - self._indices_in_image)  # [groups]

    def find_matches(self, candidate_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the candidate and the reference entry indices, each [pairs], of all such pairs within a group.

        The first `candidate_count` sentences of each image are candidates, and the others are references.
        """
        bounds = np.append(self.group_starts, len(self.hashes))
        is_reference = self._indices_in_image >= candidate_count
        reference_counts = np.diff(np.append(0, np.cumsum(is_reference))[bounds])
        candidate_counts = np.diff(bounds) - reference_counts

        matched_groups = np.flatnonzero(candidate_counts * reference_counts)
        starts = bounds[matched_groups]
        candidate_counts = candidate_counts[matched_groups]
        pair_counts = candidate_counts * reference_counts[matched_groups]

        pair_groups = np.repeat(np.arange(len(matched_groups)), pair_counts)
        pair_offsets = np.arange(len(pair_groups)) - (np.cumsum(pair_counts) - pair_counts)[pair_groups]
        reference_offsets, candidate_offsets = np.divmod(pair_offsets, candidate_counts[pair_groups])
        return starts[pair_groups] + candidate_offsets, (starts + candidate_counts)[pair_groups] + reference_offsets


class NgramLookupTable:
    """Maps n-gram hashes to values. Hashes are uniform, so their high bits select the start of a short linear probe."""

    def __init__(self, sorted_hashes: np.ndarray, values: np.ndarray, default: float) -> None:
        self._hashes = np.append(sorted_hashes, np.iinfo(np.int64).max)  # the sentinel terminates every probe
        self._values = np.append(values, default)
        self._default = default
        bucket_bits = (2 * len(sorted_hashes)).bit_length()
        self._shift = _HASH_BITS - bucket_bits
        self._bucket_starts = np.searchsorted(sorted_hashes, np.arange(2**bucket_bits) << self._shift).astype(np.int32)

    def __getitem__(self, hashes: np.ndarray) -> np.ndarray:
        indices = self._bucket_starts[hashes >> self._shift].astype(np.intp)
        pending = np.flatnonzero(self._hashes[indices] < hashes)
        while len(pending):
            indices[pending] += 1
            pending = pending[self._hashes[indices[pending]] < hashes[pending]]
        return np.where(self._hashes[indices] == hashes, self._values[indices], self._default)


def find_run_starts(sorted_values: np.ndarray) -> np.ndarray:
    """Return the index at which each run of equal values starts."""
    is_first = np.ones(len(sorted_values), bool)
    np.not_equal(sorted_values[1:], sorted_values[:-1], out=is_first[1:])
    return np.flatnonzero(is_first)


def _compute_sorted_keys(token_ids: np.ndarray, sentence_indices: np.ndarray) -> np.ndarray:
    """Return the sorted keys of all n-grams that lie within one sentence. Both arguments are [tokens]."""
    rolling_hashes = np.zeros_like(token_ids)
    keys_by_order = []
    for order in range(MAX_ORDER):
        last_token_ids = token_ids[order:]
        last_sentence_indices = sentence_indices[order:]
        rolling_hashes = (rolling_hashes[: len(last_token_ids)] + last_token_ids) * _HASH_MULTIPLIER
        hashes = ((rolling_hashes >> np.uint64(64 - _TOKEN_HASH_BITS)).view(np.int64) << _ORDER_BITS) | order
        is_within_sentence = sentence_indices[: len(hashes)] == last_sentence_indices
        keys_by_order.append(((hashes << _SENTENCE_BITS) | last_sentence_indices)[is_within_sentence])
    keys = np.concatenate(keys_by_order)
    keys.sort()
    return keys
