"""The evaluation of a split beyond its scores: confidence intervals, caption statistics and the human baseline."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from captionry.data import Example
from captionry.metrics.bootstrap import compute_intervals
from captionry.metrics.caption_statistics import compute_caption_statistics
from captionry.metrics.image_statistics import PerImageStatistics
from captionry.text.tokenizer import tokenize

Retrieve = Callable[[list[str], list[int]], dict[str, float]]  # captions and their image indices to retrieval metrics


class TrainingCaptions:
    """The set of tokenized training captions. It stores only 64-bit hashes, because there can be millions."""

    def __init__(self, training_examples: Iterable[Example]) -> None:
        hashes = (_hash_words(tokenize(caption)) for example in training_examples for caption in example.captions)
        self._hashes = np.sort(np.fromiter(hashes, np.uint64))

    def __contains__(self, words: object) -> bool:
        assert isinstance(words, tuple)
        key = np.uint64(_hash_words(words))
        return bool(self._hashes.searchsorted(key, "right") > self._hashes.searchsorted(key, "left"))


class CaptionEvaluator:
    def __init__(
        self,
        examples: Iterable[Example],
        training_captions: TrainingCaptions,
        retrieve: Retrieve | None = None,
        training_references: Sequence[list[str]] | None = None,
    ) -> None:
        """`training_references` is passed to `PerImageStatistics`."""
        self.references = [example.captions for example in examples]
        self.training_references = training_references
        self._training_captions = training_captions
        self._retrieve = retrieve

    def compute_statistics(self, captions: list[str]) -> PerImageStatistics:
        """Score one caption for each image."""
        return PerImageStatistics(captions, self.references, self.training_references)

    def compute_details(
        self, captions: list[str], statistics: PerImageStatistics, image_indices: list[int] | None = None
    ) -> dict[str, Any]:
        """Return the intervals and the caption statistics. `image_indices` is required for a subset of the images."""
        return {
            "intervals": compute_intervals(statistics),
            "qualities": self.compute_caption_metrics(captions, image_indices),
        }

    def compute_caption_metrics(self, captions: list[str], image_indices: list[int] | None = None) -> dict[str, float]:
        """Return the caption statistics, and the retrieval metrics if `retrieve` is set."""
        metrics = compute_caption_statistics(captions, self._training_captions)
        if self._retrieve:
            metrics |= self._retrieve(captions, image_indices or list(range(len(captions))))
        return metrics

    def evaluate_human_baseline(self) -> dict[str, Any] | None:
        """Score each image's first reference against its others. Return None unless two images have several."""
        image_indices = [index for index, texts in enumerate(self.references) if len(texts) > 1]
        if len(image_indices) < 2:
            return None
        captions = [self.references[index][0] for index in image_indices]
        references = [self.references[index][1:] for index in image_indices]
        statistics = PerImageStatistics(captions, references, self.training_references)
        details = self.compute_details(captions, statistics, image_indices)
        return {"images": len(image_indices), "scores": statistics.compute_scores(), **details}


def _hash_words(words: Iterable[str]) -> int:
    """Return a 64-bit hash that, unlike the built-in `hash`, is the same in every process."""
    return int.from_bytes(hashlib.blake2b(" ".join(words).encode(errors="replace"), digest_size=8).digest())
