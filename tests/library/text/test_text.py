import pickle
import unicodedata
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from captionry import CaptionryError
from captionry.config.sections import TextSettings
from captionry.text.lexicon import Lexicon, describe_lexicon
from captionry.text.tokenizer import detokenize, tokenize
from captionry.text.vocabulary import END, FIRST_WORD, PAD, UNKNOWN, Vocabulary


@pytest.mark.parametrize(
    ("caption", "words"),
    [
        ("A dog's ball, in the grass.", "a dog 's ball in the grass"),
        ("A dog 's ball , in the grass .", "a dog 's ball in the grass"),
        ("The dogs\u2019 \u201cred\u201d T-shirt isn\u2019t here!", "the dogs red t-shirt is n't here"),
        ("It cannot. Two men (tall) pay $3.50...", "it can not two men tall pay $ 3.50"),
        ("一只狗\uff0c在跑。", "一 只 狗 在 跑"),
        ("Cafe\u0301 -- नमस्ते", "caf\u00e9 नमस्ते"),
    ],
)
def test_tokenize_follows_treebank_conventions(caption, words):
    assert tokenize(caption) == words.split()
    assert tokenize(detokenize(words.split())) == words.split()


def test_detokenize_restores_spacing():
    assert detokenize(tokenize("A dog's ball isn't 50% red")) == "a dog's ball isn't 50% red"
    assert detokenize(tokenize("犬がボールで遊ぶ。")) == "犬がボールで遊ぶ"


def test_vocabulary_keeps_frequent_words_up_to_max_words():
    counts = Counter(a=500, dog=300, cat=5, zebra=4)
    assert Vocabulary.build(counts, TextSettings()).words == ["a", "dog", "cat"]
    assert Vocabulary.build(counts, TextSettings(max_words=2)).words == ["a", "dog"]
    with pytest.raises(CaptionryError, match="min_count"):
        Vocabulary.build(counts, TextSettings(min_count=501))


def test_small_dataset_keeps_rare_words():
    assert Vocabulary.build(Counter(a=6, dog=2, cat=1), TextSettings()).words == ["a", "dog", "cat"]


def test_special_tokens_are_omitted_from_text():
    assert Vocabulary(["a", "dog"]).to_text([FIRST_WORD, UNKNOWN, FIRST_WORD + 1, END, PAD]) == "a dog"


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("\u00bfQu\u00e9 hace el ni\u00f1o?", "qu\u00e9 hace el ni\u00f1o"),
        ("\u00ab\u00a0L\u2019homme jusqu\u2019\u00e0 l\u2019eau\u00a0\u00bb", "l'homme jusqu'\u00e0 l'eau"),
        (
            "\u200f\u0643\u064e\u0644\u0652\u0628\u060c \u064a\u062c\u0631\u064a\u061f",
            "\u0643\u064e\u0644\u0652\u0628 \u064a\u062c\u0631\u064a",
        ),
        ("कुत्ता दौड़ रहा है।", "कुत्ता दौड़ रहा है"),
        ("「3只狗」穿着T恤。", "3只狗穿着t恤"),
        ("สุนัขวิ่ง", "สุนัขวิ่ง"),
        ("\u0130ki k\u00f6pek", "iki k\u00f6pek"),
        ("Player #12 is gonna pay $5", "player #12 is gonna pay $5"),
    ],
)
def test_detokenize_round_trip_in_multiple_languages(caption, expected):
    assert detokenize(tokenize(caption)) == expected


def test_combining_marks_stay_attached_to_base_character():
    assert tokenize("วิ่ง か\u3099") == ["วิ่", "ง", "\u304c"]


PRODUCTS = [f"{brand} USB-C bottle, {size}ml" for brand in ("Acme", "iFlask") for size in (250, 500)] * 20 + ["Zq-9 犬"]


def test_subwords_preserve_case_and_encode_unseen_terms():
    lexicon = Lexicon.build(iter(PRODUCTS), TextSettings(vocabulary="subwords"))
    vocabulary = pickle.loads(pickle.dumps(lexicon.vocabulary))
    unseen_text = "Acme Z9-USB 52ml, 犬"
    assert (
        vocabulary.to_text(vocabulary.get_ids_by_token()[piece] for piece in vocabulary.split(unseen_text))
        == unseen_text
    )
    assert len(vocabulary.split(PRODUCTS[0])) == 7
    assert vocabulary.join(vocabulary.split("A dog 's ball , red .")) == "A dog's ball, red."
    assert lexicon.summary["coverage"] == 1


def test_subwords_respect_max_words_and_ignore_caption_order():
    text_settings = TextSettings(vocabulary="subwords", max_words=40)
    words = Lexicon.build(iter(PRODUCTS), text_settings).vocabulary.words
    assert Lexicon.build(reversed(PRODUCTS), text_settings).vocabulary.words == words
    assert len(words) <= 40


def test_summary_reports_truncated_captions():
    lexicon = Lexicon.build(iter(["a b c", "a b", "a", "a"]), TextSettings(max_length=3))
    assert "About 25% of the captions are truncated" in describe_lexicon(lexicon.summary)


_SCRIPTS = "a dog's T-shirt É ß кот كَلْب कुत्ता 犬 ボール วิ่ง 500ml isn't $3.50 50%".split()  # noqa: SIM905
_SENTENCES = st.lists(
    st.tuples(st.sampled_from(_SCRIPTS), st.sampled_from([" ", ", ", "。", "\u00a0", "! ", "\u200e "]))
)
DETERMINISTIC = settings(derandomize=True, deadline=None, database=None, max_examples=300)


@DETERMINISTIC
@given(_SENTENCES.map(lambda pairs: "".join(map("".join, pairs))))
def test_tokenize_inverts_detokenize(caption):
    assert tokenize(detokenize(tokenize(caption))) == tokenize(caption)


@DETERMINISTIC
@given(st.text())
def test_tokens_have_no_spaces_and_ignore_unicode_normal_form(caption):
    words = tokenize(caption)
    assert " ".join(words).split() == words
    assert tokenize(unicodedata.normalize("NFD", caption)) == words


@DETERMINISTIC
@given(
    st.lists(
        st.text(st.characters(categories=["L", "M", "N", "P", "Sc", "Zs"]), min_size=1).filter(str.strip), min_size=1
    )
)
def test_subwords_round_trip_training_text_except_spacing(captions):
    vocabulary = Lexicon.build(iter(captions), TextSettings(vocabulary="subwords")).vocabulary
    for caption in captions:
        text = vocabulary.to_text(vocabulary.get_ids_by_token()[piece] for piece in vocabulary.split(caption))
        assert text.replace(" ", "") == "".join(unicodedata.normalize("NFC", caption).split())
