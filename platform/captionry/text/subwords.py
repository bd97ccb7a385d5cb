"""A subword vocabulary, which preserves case, punctuation and rare terms such as "USB-C" and "500ml"."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Self

import regex
from tokenizers import Tokenizer, models, trainers

from captionry.config.sections import TextSettings
from captionry.text.tokenizer import detokenize, normalize_text, remove_extra_spaces
from captionry.text.vocabulary import Vocabulary, count_parts, select_min_count

_SPACE_MARKER = "\u2581"  # the prefix of the first piece after a space
# A pre-token is a clitic, a run of letters and digits, or any other grapheme. No piece spans two pre-tokens.
_PRETOKEN = regex.compile(rf"{_SPACE_MARKER}?(?:'\p{{L}}{{1,2}}\b|[\p{{L}}\p{{M}}\p{{N}}]{{1,32}}|\X)")
_UNKNOWN_PIECE = " "  # occurs in no pre-token


class Subwords(Vocabulary):
    """Learns pieces by byte-pair encoding and splits text by longest match, so no merge table has to be stored."""

    @classmethod
    def build(cls, counts: Counter[str], settings: TextSettings) -> Self:
        character_counts = count_parts(counts, list)
        alphabet = sorted(character_counts, key=lambda character: (-character_counts[character], character))
        alphabet = alphabet[: settings.max_words]

        tokenizer = Tokenizer(models.BPE())
        min_count = select_min_count(counts, settings)
        trainer = trainers.BpeTrainer(vocab_size=settings.max_words, min_frequency=min_count, show_progress=False)
        tokenizer.train_from_iterator(counts.elements(), trainer)
        merged_pieces = sorted(piece for piece in tokenizer.get_vocab() if len(piece) > 1)

        # Intermediate merges that longest match never selects are dropped. All characters are kept as a fallback.
        piece_counts = cls([*alphabet, *merged_pieces]).count_tokens(counts)
        used_pieces = [piece for piece in piece_counts if len(piece) > 1]
        return cls(sorted([*alphabet, *used_pieces], key=lambda piece: (-piece_counts[piece], piece)))

    @staticmethod
    def convert_word_to_piece(word: str) -> str:
        """Return the piece that represents a word-level token. Clitics and unspaced scripts take no leading space."""
        is_spaced = " " in detokenize([word, word])
        return _SPACE_MARKER + word if is_spaced else word

    @staticmethod
    def pretokenize(caption: str) -> list[str]:
        return [pretoken for chunk in caption.split() for pretoken in _pretokenize_chunk(chunk)]

    def split_pretoken(self, pretoken: str) -> list[str]:
        return self._split_by_longest_match(pretoken)

    def join(self, words: list[str]) -> str:
        text = "".join(words).replace(_SPACE_MARKER, " ")
        return remove_extra_spaces(" ".join(text.split()))

    def __getstate__(self) -> dict[str, list[str]]:
        """Exclude the cached closure, which cannot be pickled."""
        return {"words": self.words}

    @functools.cached_property
    def _split_by_longest_match(self) -> Callable[[str], list[str]]:
        piece_ids = self.get_ids_by_token() | {_UNKNOWN_PIECE: 0}
        model = models.WordPiece(piece_ids, unk_token=_UNKNOWN_PIECE, continuing_subword_prefix="")

        @functools.lru_cache(maxsize=2**18)
        def split_pretoken(pretoken: str) -> list[str]:
            pieces = [token.value for token in model.tokenize(pretoken)]
            return list(pretoken) if pieces == [_UNKNOWN_PIECE] else pieces

        return split_pretoken


@functools.lru_cache(maxsize=2**18)
def _pretokenize_chunk(chunk: str) -> list[str]:
    text = normalize_text(chunk)
    return _PRETOKEN.findall(_SPACE_MARKER + text) if text else []
