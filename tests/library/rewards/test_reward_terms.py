"""The reward of the GAN phase counts whole words, for both word and subword vocabularies."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from captionry.config.sections import GanSettings, TextSettings
from captionry.rewards.weighted_sum import Reward
from captionry.text.lexicon import Lexicon
from captionry.text.tokenized import TokenizedCaptions
from captionry.text.vocabulary import END, PAD
from support.factories import build_random_features

REFERENCES = [
    ["A Labrador chases the frisbee.", "the labrador is chasing a frisbee"],
    ["Two surfboards, on the beach!", "a surfboard on a beach"],
    ["A red USB-C cable on a table.", "a cable on the table"],
]


def compute_rewards(vocabulary_kind, captions, has_end=True, **settings):
    """Score `captions` against the references of image 0."""
    text_settings = TextSettings(vocabulary=vocabulary_kind, min_count=3 if vocabulary_kind == "subwords" else 1)
    vocabulary = Lexicon.build((text for texts in REFERENCES for text in texts), text_settings).vocabulary
    ids = vocabulary.get_ids_by_token()
    rows = [torch.tensor([ids[piece] for piece in vocabulary.split(text)] + [END] * has_end) for text in captions]
    token_ids = pad_sequence(rows, batch_first=True, padding_value=PAD)[None]
    reward = Reward(GanSettings(**settings), TokenizedCaptions(REFERENCES, vocabulary), 40, None)
    return {name: values[0] for name, values in reward(np.array([0]), build_random_features(1), token_ids).items()}


@pytest.mark.parametrize("has_end", [True, False])
@pytest.mark.parametrize("metric", ["cider", "bleu"])
def test_subword_reward_equals_word_reward(metric, has_end):
    captions = ["A Labrador chases the frisbee.", "a labrador chases a frisbee", "the labrador is on the beach"]
    expected = compute_rewards("words", captions, has_end, reward=metric)["reward"]
    actual = compute_rewards("subwords", captions, has_end, reward=metric)["reward"]
    assert expected[0] > expected[1] > 0
    torch.testing.assert_close(actual, expected)


def test_subword_reward_is_lower_without_end_token():
    captions = ["a labrador chases the frisbee"]
    assert compute_rewards("subwords", captions)["Q"] > compute_rewards("subwords", captions, has_end=False)["Q"]


@pytest.mark.parametrize("vocabulary_kind", ["words", "subwords"])
def test_repetition_penalty_counts_repeated_content_words(vocabulary_kind):
    captions = ["a labrador on a beach", "A Labrador on a labrador", "a table on a table on a table"]
    terms = compute_rewards(vocabulary_kind, captions, repetition_penalty=0.25)
    assert terms["repetitions"].tolist() == [0, 1, 2]
    torch.testing.assert_close(terms["reward"], terms["Q"] - torch.tensor([0, 0.25, 0.5]))
