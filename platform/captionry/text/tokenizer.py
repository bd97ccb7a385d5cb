"""The word tokenizer. Training and scoring share it, so that rewards and metrics count the same words.

It follows the Penn Treebank conventions of COCO's Java tokenizer: lower case, separate clitics, no punctuation.
"""

import functools
import re
import unicodedata
from collections.abc import Callable

import regex

# Scripts without spaces between words. Each of their characters, with its marks, counts as a word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u30fc\uff70\uff9e\uff9f]"
_UNSPACED_CHARACTER = regex.compile(rf"(?!\p{{M}}){_UNSPACED}\p{{M}}*")
_SPACE_NEXT_TO_UNSPACED = regex.compile(rf"(?<={_UNSPACED}\p{{M}}*) | (?={_UNSPACED})")
# Control characters, soft hyphens, directional marks and byte-order marks. Persian and Indic scripts need the joiners.
_INVISIBLE = regex.compile(r"[\p{Cc}\p{Cf}\p{Cs}--[\s\x1c-\x1f\u200b-\u200d]]", regex.V1)
_ASCII_EQUIVALENTS = str.maketrans("\u2018\u2019\u2010\u2011\u0130\uff05", "''--I%")
# Catalan's middle dot and Hebrew's geresh are parts of words.
_OTHER_PUNCTUATION = regex.compile(r"[\p{P}\u200b--[\x00-\x7f\xb7\u05f3\u05f4]]", regex.V1)
_PUNCTUATION = ".,:;!?'\"`-()[]{}*"
_CLITIC = re.compile(r"'(?:s|m|d|re|ve|ll)|n't")
_EXTRA_SPACE = re.compile(rf" (?=(?:{_CLITIC.pattern}|[%.,])(?: |$))|(?<=[$#]) (?=\d)")
_SPLIT_CONTRACTION = re.compile(r"\b(?:gon na|got ta|wan na|gim me|lem me)\b")
_PLAIN_WORD = re.compile(r"(?!(?:cannot|gonna|gotta|wanna|gimme|lemme)$)[a-z]+")
_ELISION = regex.compile(r"(?:[cdjlmnst]|\p{L}*qu)'(?!(?:s|m|d|re|ve|ll|t)$)[\p{L}\p{M}-]+")  # as in French: l'eau


def tokenize(caption: str) -> list[str]:
    return [word for chunk in caption.split() for word in _tokenize_chunk(chunk)]


def detokenize(words: list[str]) -> str:
    """Join `words` with conventional spacing, as in "a dog's ball"."""
    text = remove_extra_spaces(" ".join(words))
    text = _SPLIT_CONTRACTION.sub(lambda match: match[0].replace(" ", ""), text)
    return text if text.isascii() else _SPACE_NEXT_TO_UNSPACED.sub("", text)


def remove_extra_spaces(text: str) -> str:
    """Remove the spaces before clitics, "%", "." and ",", and between "$" or "#" and a digit."""
    return _EXTRA_SPACE.sub("", text)


def normalize_text(text: str) -> str:
    """Remove invisible characters and apply NFC normalization."""
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", text))


@functools.lru_cache(maxsize=2**18)
def _tokenize_chunk(chunk: str) -> tuple[str, ...]:
    # NLTK receives one whitespace-separated chunk at a time, so it needs no sentence splitter and can be cached.
    text = normalize_text(chunk).translate(_ASCII_EQUIVALENTS).lower()
    text = _OTHER_PUNCTUATION.sub(" ", normalize_text(text))
    parts = _UNSPACED_CHARACTER.sub(r" \g<0> ", text).split()
    return tuple(word for part in parts for word in _apply_treebank_rules(part))


@functools.lru_cache(maxsize=2**16)
def _apply_treebank_rules(part: str) -> list[str]:
    has_no_ascii = not part.isascii() and not any(map(str.isascii, part))
    if has_no_ascii or _PLAIN_WORD.fullmatch(part) or _CLITIC.fullmatch(part):
        return [part]
    stripped = part.strip(_PUNCTUATION)
    if _ELISION.fullmatch(stripped):
        return [stripped]
    tokens = _load_treebank_tokenizer()(part)
    words = (word if _CLITIC.fullmatch(word) else word.strip(_PUNCTUATION) for word in tokens)
    return [word for word in words if word]


@functools.cache
def _load_treebank_tokenizer() -> Callable[[str], list[str]]:
    from nltk.tokenize import NLTKWordTokenizer

    return NLTKWordTokenizer().tokenize
