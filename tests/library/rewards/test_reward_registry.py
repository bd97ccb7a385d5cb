"""A new reward requires one function or class, and one registration."""

import math

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from captionry import CaptionryError
from captionry.config.rewards import REWARD_TERMS, register_reward
from captionry.config.sections import GanSettings, TextSettings
from captionry.recipe import load_recipe
from captionry.rewards.base import RewardTerm
from captionry.rewards.weighted_sum import Reward
from captionry.text.lexicon import Lexicon
from captionry.text.tokenized import TokenizedCaptions
from captionry.text.vocabulary import END, FIRST_WORD, PAD
from support.factories import build_random_features, train_plan

REFERENCES = [["a dog runs", "the dog"], ["a cat sleeps"]]
CAPTIONS = ["a cat", "the cat sleeps", "dog", "a dog runs"]  # two for image 1, then two for image 0


@pytest.fixture(autouse=True)
def restore_registry():
    original_terms = dict(REWARD_TERMS)
    yield
    REWARD_TERMS.clear()
    REWARD_TERMS.update(original_terms)


def compute_rewards(name, vocabulary_kind="words"):
    settings = TextSettings(vocabulary=vocabulary_kind, min_count=1)
    vocabulary = Lexicon.build((text for texts in REFERENCES for text in texts), settings).vocabulary
    ids = vocabulary.get_ids_by_token()
    rows = [torch.tensor([ids[token] for token in vocabulary.split(text)] + [END]) for text in CAPTIONS]
    token_ids = pad_sequence(rows, batch_first=True, padding_value=PAD).unflatten(0, (2, 2))
    reward = Reward(GanSettings(reward=name), TokenizedCaptions(REFERENCES, vocabulary), 40, None)
    return reward(np.array([1, 0]), build_random_features(2), token_ids)["reward"].tolist()


def test_training_maximizes_registered_function(tmp_path):
    def mentions_snow(captions, references):
        return [float("snow" in caption.split()) for caption in captions]

    register_reward("snow", mentions_snow)
    overrides = {"gan.reward": "snow", "gan.lambda": 0, "gan.epochs": 5, "gan.learning_rate": 1e-2}
    history = train_plan(tmp_path, overrides).phases["gan"].read_result()["history"]
    assert history[-1]["train"]["reward"] > history[0]["train"]["reward"] + 0.2
    assert history[-1]["train"]["reward"] > 0.9  # about a third of the images show snow


@pytest.mark.parametrize("vocabulary_kind", ["words", "subwords"])
def test_function_receives_each_caption_with_its_references(vocabulary_kind):
    calls = []

    def record_call(captions, references):
        calls.append((captions, references))
        return list(range(len(captions)))

    register_reward("index", record_call)
    assert compute_rewards("index", vocabulary_kind) == [[0, 1], [2, 3]]
    assert calls == [(CAPTIONS, [REFERENCES[1], REFERENCES[1], REFERENCES[0], REFERENCES[0]])]


def test_term_class_scores_token_ids():
    class LengthTerm(RewardTerm):
        def __call__(self, batch):
            return (batch.word_ids >= FIRST_WORD).sum(-1).float()

    register_reward("length", LengthTerm)
    assert compute_rewards("length") == [[2, 3], [1, 3]]


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ([1.0], r"got shape \[1\]"),
        (None, "got NoneType"),
        (["high"] * 4, "got list"),
        ([0, 0, math.nan, 0], "got nan for 'dog'"),
    ],
)
def test_invalid_function_result_is_rejected(scores, message):
    register_reward("invalid", lambda captions, references: scores)
    with pytest.raises(CaptionryError, match=rf"gan\.reward=invalid .* 4 captions; {message}"):
        compute_rewards("invalid")


def test_unregistered_name_is_rejected_when_recipe_loads():
    with pytest.raises(CaptionryError, match=r"gan\.reward: unknown reward 'cidr'\. Did you mean 'cider'"):
        load_recipe(overrides={"gan.reward": "cidr"})


def test_duplicate_name_is_rejected():
    with pytest.raises(ValueError, match="already registered"):
        register_reward("cider", lambda captions, references: [])
