"""Ranks a pool of captions, which consists of all indexed captions of an image's neighbours.

A caption id is `image_index * captions_per_image + caption_index`.
"""

import functools

import numpy as np
from torch import Tensor

from captionry.metrics.token_scores import CiderD
from captionry.text.vocabulary import PAD

NO_CAPTION_ID = -1

_RANKING_CACHE_SIZE = 8192  # validation ranks the same pools after every epoch
_CIDER_BATCH_SIZE = 512


class ConsensusRanker:
    """Ranks by consensus: the sum of a caption's `consensus_size` highest CIDEr scores against the pool's captions."""

    def __init__(self, captions: Tensor, consensus_size: int, guidance_count: int) -> None:
        """`captions` [training images, captions, length] holds token ids without END."""
        self._captions = captions.numpy()
        self._consensus_size = consensus_size
        self._guidance_count = guidance_count
        self._cider = CiderD(captions.split(_CIDER_BATCH_SIZE))
        self.rank_captions = functools.lru_cache(_RANKING_CACHE_SIZE)(self._rank_captions)

    def compute_consensus(self, image_indices: tuple[int, ...], captions: np.ndarray) -> np.ndarray:
        """Return the consensus [captions] of `captions` [captions, length] with the pool of `image_indices`."""
        _, pool = self._get_pool(image_indices)
        return self._sum_top_scores(self._cider.compute_pairwise_scores(captions, pool))

    def _rank_captions(self, image_indices: tuple[int, ...]) -> np.ndarray:
        """Return the ids [guidance_count] of the captions with the highest consensus. A smaller pool is repeated."""
        caption_ids, pool = self._get_pool(image_indices)
        if not len(pool):
            return np.full(self._guidance_count, NO_CAPTION_ID)
        scores = self._cider.compute_pairwise_scores(pool)
        np.fill_diagonal(scores, 0)
        order = np.argsort(-self._sum_top_scores(scores), stable=True)
        return np.resize(caption_ids[order], self._guidance_count)

    def _get_pool(self, image_indices: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids [pool] and the tokens [pool, length] of the non-empty captions of `image_indices`."""
        _, captions_per_image, length = self._captions.shape
        caption_ids = _get_caption_ids(image_indices, captions_per_image)
        pool = self._captions.reshape(-1, length)[caption_ids]
        is_caption = pool[:, 0] != PAD
        return caption_ids[is_caption], pool[is_caption]

    def _sum_top_scores(self, scores: np.ndarray) -> np.ndarray:
        return np.sort(scores)[:, -self._consensus_size :].sum(1)


class VoteRanker:
    """Ranks without the captions' text: each neighbour adds 1 / rank to each of its precomputed guidance captions."""

    def __init__(self, guidance_ids: np.ndarray, has_vector: np.ndarray, guidance_count: int) -> None:
        """`guidance_ids` is [training images, ranks]. `has_vector` [caption ids] marks the selectable captions."""
        self._guidance_ids = guidance_ids
        self._has_vector = has_vector
        self._guidance_count = guidance_count
        self._rank_weights = 1 / np.arange(1, guidance_ids.shape[1] + 1)

    def rank_captions(self, image_indices: tuple[int, ...]) -> np.ndarray:
        """Return the ids [guidance_count] of the captions with the highest vote totals. A smaller pool is repeated."""
        captions_per_image = len(self._has_vector) // len(self._guidance_ids)
        caption_ids = _get_caption_ids(image_indices, captions_per_image)
        caption_ids = caption_ids[self._has_vector[caption_ids]]
        if not len(caption_ids):
            return np.full(self._guidance_count, NO_CAPTION_ID)
        has_vote = caption_ids[:, None, None] == self._guidance_ids[list(image_indices)]  # [pool, neighbours, ranks]
        votes = has_vote.sum(axis=1) @ self._rank_weights
        return np.resize(caption_ids[np.argsort(-votes, stable=True)], self._guidance_count)


def _get_caption_ids(image_indices: tuple[int, ...], captions_per_image: int) -> np.ndarray:
    first_ids = np.array(image_indices, np.int64) * captions_per_image
    return (first_ids[:, None] + np.arange(captions_per_image)).ravel()
