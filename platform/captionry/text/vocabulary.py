"""The special token ids, and the word-level vocabulary."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Self

from captionry.config.sections import TextSettings
from captionry.text.tokenizer import detokenize, tokenize
from captionry.utils.errors import CaptionryError

if TYPE_CHECKING:
    from torch import Tensor

PAD = 0
START = 1
UNKNOWN = 2
END = 3
FIRST_WORD = 4

_DEFAULT_MIN_COUNT = 5
_MIN_COVERAGE = 0.97


class Vocabulary:
    """Splits a caption into pre-tokens, and each pre-token into tokens. Here, a pre-token is a word and one token."""

    def __init__(self, words: list[str]) -> None:
        self.words = words  # words[i] has the id FIRST_WORD + i

    @classmethod
    def build(cls, counts: Counter[str], settings: TextSettings) -> Self:
        """Build a vocabulary from pre-token `counts`, which must come from the training split only."""
        min_count = select_min_count(counts, settings)
        words = [word for word, count in counts.items() if count >= min_count]
        if not words:
            raise CaptionryError(f"No word occurs {min_count} times in the training captions. Lower text.min_count.")
        words.sort(key=lambda word: (-counts[word], word))
        return cls(words[: settings.max_words])

    @staticmethod
    def pretokenize(caption: str) -> list[str]:
        return tokenize(caption)

    @classmethod
    def count_pretokens(cls, captions: Iterable[str]) -> Counter[str]:
        # Counting whitespace-separated chunks first means that each distinct chunk is tokenized only once.
        chunk_counts = Counter(itertools.chain.from_iterable(map(str.split, captions)))
        return count_parts(chunk_counts, cls.pretokenize)

    def split_pretoken(self, pretoken: str) -> list[str]:
        return [pretoken]

    def split(self, caption: str) -> list[str]:
        """Return the tokens of `caption`, including those that are out of vocabulary."""
        return [token for pretoken in self.pretokenize(caption) for token in self.split_pretoken(pretoken)]

    def join(self, words: list[str]) -> str:
        """Return the text of a list of tokens."""
        return detokenize(words)

    def __len__(self) -> int:
        return FIRST_WORD + len(self.words)

    def get_ids_by_token(self) -> dict[str, int]:
        """Return a new dictionary from each token to its id."""
        return {word: token_id for token_id, word in enumerate(self.words, FIRST_WORD)}

    def to_text(self, token_ids: Iterable[int]) -> str:
        """Return the text of `token_ids`, skipping special tokens."""
        return self.join([self.words[token_id - FIRST_WORD] for token_id in token_ids if token_id >= FIRST_WORD])

    def count_tokens(self, pretoken_counts: Counter[str]) -> Counter[str]:
        return count_parts(pretoken_counts, self.split_pretoken)

    def compute_coverage(self, token_counts: Counter[str]) -> float:
        """Return the fraction of the token occurrences in `token_counts` that are in this vocabulary."""
        return sum(token_counts[word] for word in self.words) / max(1, token_counts.total())


def mask_end_token(token_ids: "Tensor") -> "Tensor":
    """Return a copy of `token_ids` with END replaced by PAD."""
    return token_ids.masked_fill(token_ids == END, PAD)


def select_min_count(counts: Counter[str], settings: TextSettings) -> int:
    """Return `settings.min_count`, or else the highest threshold up to the default that reaches `_MIN_COVERAGE`.

    A fixed threshold would leave a small dataset with almost no words.
    """
    if settings.min_count:
        return settings.min_count
    for min_count in range(_DEFAULT_MIN_COUNT, 1, -1):
        covered_count = sum(count for count in counts.values() if count >= min_count)
        if covered_count >= _MIN_COVERAGE * counts.total():
            return min_count
    return 1


def count_parts(counts: Counter[str], split: Callable[[str], list[str]]) -> Counter[str]:
    """Return the counts of the parts that `split` produces from each string in `counts`."""
    part_counts: Counter[str] = Counter()
    for text, count in counts.items():
        for part in split(text):
            part_counts[part] += count
    return part_counts
