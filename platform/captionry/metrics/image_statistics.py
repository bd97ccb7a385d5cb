"""Per-image sufficient statistics of BLEU, ROUGE-L and CIDEr, from pycocoevalcap. A resample needs only sums."""

from collections.abc import Sequence

import numpy as np
from pycocoevalcap.bleu.bleu_scorer import cook_refs, cook_test
from pycocoevalcap.cider.cider_scorer import CiderScorer
from pycocoevalcap.rouge.rouge import Rouge

from captionry.metrics.frequencies import EMPTY_DOCUMENT, is_small_split
from captionry.text.tokenizer import tokenize

Scores = dict[str, float]

# These are the constants of pycocoevalcap's BLEU.
_NUMERATOR_EPSILON = 1e-15
_DENOMINATOR_EPSILON = 1e-9


class PerImageStatistics:
    """The statistics of one caption for each image. CIDEr's document frequencies are fixed across resamples.

    The columns of `rows` [images, 13] are: 4 n-gram match counts, 4 n-gram counts, the caption length, the closest
    reference length, ROUGE-L, CIDEr, and the constant 1.
    """

    def __init__(
        self, captions: list[str], references: list[list[str]], training_references: Sequence[list[str]] | None = None
    ) -> None:
        """A small split adds `training_references` to its document frequencies. None always matches pycocoevalcap."""
        self.results = {index: [_normalize_caption(caption)] for index, caption in enumerate(captions)}
        self.ground_truth = {index: list(map(_normalize_caption, texts)) for index, texts in enumerate(references)}
        extra_documents = []
        if training_references is not None and is_small_split(len(captions)):
            extra_documents = [*training_references, EMPTY_DOCUMENT]
        self.cider = self._compute_cider(extra_documents)
        _, rouge = Rouge().compute_score(self.ground_truth, self.results)
        self.rows = np.column_stack([self._compute_bleu_counts(), rouge, self.cider, np.ones(len(captions))])

    def compute_scores(self) -> Scores:
        """Return the corpus-level scores of all images."""
        return {name: float(value) for name, value in compute_corpus_scores(self.rows.sum(0)).items()}

    def _compute_bleu_counts(self) -> list[list[int]]:
        rows = []
        for index, texts in self.ground_truth.items():
            counts = cook_test(self.results[index][0], cook_refs(texts), eff="closest")
            rows.append([*counts["correct"], *counts["guess"], counts["testlen"], counts["reflen"]])
        return rows

    def _compute_cider(self, extra_documents: list[list[str]]) -> np.ndarray:
        """Return each image's CIDEr. `extra_documents` are references that only count in the document frequencies."""
        scorer = CiderScorer()
        for index, texts in self.ground_truth.items():
            scorer.cook_append(self.results[index][0], texts)
        for texts in extra_documents:
            scorer.cook_append("", list(map(_normalize_caption, texts)))
        return scorer.compute_score()[1][: len(self.ground_truth)]


def compute_corpus_scores(sums: np.ndarray) -> dict[str, np.ndarray]:
    """Return the scores for `sums` of `PerImageStatistics.rows`, which is [13] or [resamples, 13]."""
    columns = sums.T
    match_counts = columns[:4]
    ngram_counts = columns[4:8]
    length, reference_length, rouge, cider, image_count = columns[8:]
    precisions = (match_counts + _NUMERATOR_EPSILON) / (ngram_counts + _DENOMINATOR_EPSILON)
    length_ratio = (reference_length + _DENOMINATOR_EPSILON) / (length + _NUMERATOR_EPSILON)
    brevity_penalty = np.exp(np.minimum(0, 1 - length_ratio))
    bleu = {
        f"Bleu_{order}": brevity_penalty * product ** (1 / order)
        for order, product in enumerate(np.cumprod(precisions, axis=0), 1)
    }
    return bleu | {"ROUGE_L": rouge / image_count, "CIDEr": cider / image_count}


def _normalize_caption(caption: str) -> str:
    return " ".join(tokenize(caption))
