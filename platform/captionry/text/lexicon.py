"""A vocabulary with its pretrained word vectors, and statistics on their coverage of the training text."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from captionry.config.sections import TextSettings
from captionry.text.glove import WordVectors, read_glove
from captionry.text.subwords import Subwords
from captionry.text.vocabulary import FIRST_WORD, Vocabulary

_LENGTH_SAMPLE_SIZE = 10_000
_TRUNCATION_WARNING_FRACTION = 0.02


@dataclass(frozen=True)
class Lexicon:
    vocabulary: Vocabulary
    glove: WordVectors | None
    summary: dict[str, Any]  # stored in report.json

    @classmethod
    def build(cls, captions: Iterator[str], settings: TextSettings, initial_words: Sequence[str] = ()) -> "Lexicon":
        """Build the vocabulary of `captions`. All `initial_words` are kept, and they get the lowest ids."""
        vocabulary_class = get_vocabulary_class(settings)
        sample = list(itertools.islice(captions, _LENGTH_SAMPLE_SIZE))
        pretoken_counts = vocabulary_class.count_pretokens(itertools.chain(sample, captions))
        learned_words = vocabulary_class.build(pretoken_counts, settings).words
        words = list(dict.fromkeys([*initial_words, *learned_words]))
        vocabulary = vocabulary_class(words[: max(len(initial_words), settings.max_words)])

        token_counts = vocabulary.count_tokens(pretoken_counts)
        summary: dict[str, Any] = {
            "kind": settings.vocabulary,
            "words": len(vocabulary.words),
            "coverage": vocabulary.compute_coverage(token_counts),
            "too_long": statistics.fmean(len(vocabulary.split(caption)) >= settings.max_length for caption in sample),
        }
        if initial_words:
            summary["new"] = len(vocabulary.words) - len(initial_words)
        glove = None
        if settings.glove:
            glove = read_glove(settings.glove, vocabulary)
            covered = Vocabulary([vocabulary.words[token_id - FIRST_WORD] for token_id in glove.ids])
            summary["glove"] = {"words": len(covered.words), "coverage": covered.compute_coverage(token_counts)}
        return cls(vocabulary, glove, summary)


def get_vocabulary_class(settings: TextSettings) -> type[Vocabulary]:
    return Subwords if settings.vocabulary == "subwords" else Vocabulary


def describe_lexicon(summary: dict[str, Any]) -> str:
    """Format `Lexicon.summary` as one line."""
    text = f"Vocabulary: {summary['words']:,} {summary['kind']}, {summary['coverage']:.1%} of the training text."
    if "new" in summary:
        text += f" {summary['new']:,} are new to the model."
    glove = summary.get("glove")
    if glove:
        text += f" GloVe has {glove['words']:,} of them, {glove['coverage']:.1%} of the text."
    if summary["too_long"] > _TRUNCATION_WARNING_FRACTION:
        text += f" About {summary['too_long']:.0%} of the captions are truncated in training: raise text.max_length."
    return text
