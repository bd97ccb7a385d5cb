"""Diversity, novelty and completeness of captions, and sentence BLEU. docs/evaluation.md defines each statistic."""

import itertools
import statistics
import warnings
from collections.abc import Container

from captionry.text.english import BAD_ENDINGS, FUNCTION_WORDS
from captionry.text.tokenizer import tokenize

# The label and the format specification of each statistic, by its key in report.json.
LABELS = {
    "length": ("Words a caption", ".1f"),
    "words_used": ("Distinct words", ",.0f"),
    "distinct_2": ("Distinct bigrams", ".1%"),
    "distinct_3": ("Distinct trigrams", ".1%"),
    "copied": ("Copied from training", ".1%"),
    "bad_endings": ("Bad endings", ".1%"),
    "repeats": ("Repeat a trigram", ".1%"),
    "repeated_words": ("Repeat a content word", ".1%"),
    "own_image_1": ("Picks its own image", ".1%"),
    "own_image_5": ("Own image in top 5", ".1%"),
}


def compute_caption_statistics(captions: list[str], training_captions: Container[tuple[str, ...]]) -> dict[str, float]:
    """Return the statistics of `captions`. `training_captions` contains the words of each training caption."""
    sentences = [tuple(tokenize(caption)) for caption in captions]
    return {
        "length": statistics.fmean(map(len, sentences)),
        "words_used": len(set(itertools.chain.from_iterable(sentences))),
        "distinct_2": _compute_distinct_fraction(sentences, 2),
        "distinct_3": _compute_distinct_fraction(sentences, 3),
        "copied": statistics.fmean(words in training_captions for words in sentences),
        "bad_endings": statistics.fmean(not words or words[-1] in BAD_ENDINGS for words in sentences),
        "repeats": statistics.fmean(map(_repeats_trigram, sentences)),
        "repeated_words": statistics.fmean(map(_repeats_content_word, sentences)),
    }


def _compute_distinct_fraction(sentences: list[tuple[str, ...]], order: int) -> float:
    ngrams = [ngram for words in sentences for ngram in _list_ngrams(words, order)]
    return len(set(ngrams)) / max(1, len(ngrams))


def _repeats_trigram(words: tuple[str, ...]) -> bool:
    trigrams = _list_ngrams(words, 3)
    return len(set(trigrams)) < len(trigrams)


def _repeats_content_word(words: tuple[str, ...]) -> bool:
    content_words = [word for word in words if word not in FUNCTION_WORDS]
    return len(set(content_words)) < len(content_words)


def compute_sentence_bleu(captions: list[str], references: list[list[str]], smoothing: int) -> float:
    """Return the mean of NLTK's sentence-level BLEU-4, with the `smoothing` method 0 to 7."""
    from nltk.translate import bleu_score

    method = getattr(bleu_score.SmoothingFunction(), f"method{smoothing}")

    def score_caption(caption: str, texts: list[str]) -> float:
        try:
            return bleu_score.sentence_bleu(list(map(tokenize, texts)), tokenize(caption), smoothing_function=method)
        except AssertionError:  # method 6 asserts that at least one trigram matches
            return 0.0

    with warnings.catch_warnings(action="ignore"):  # method 0 warns for every zero score
        return statistics.fmean(itertools.starmap(score_caption, zip(captions, references, strict=True)))


def _list_ngrams(words: tuple[str, ...], order: int) -> list[tuple[str, ...]]:
    return [words[start : start + order] for start in range(len(words) - order + 1)]
