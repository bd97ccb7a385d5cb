import random

import numpy as np
import pytest
import torch
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider

from captionry.config.sections import DataSettings, TextSettings
from captionry.data import read_captions
from captionry.metrics.token_scores import CiderD, compute_bleu
from captionry.text.tokenized import TokenizedCaptions
from captionry.text.tokenizer import tokenize
from captionry.text.vocabulary import END, FIRST_WORD, PAD, Vocabulary


def assert_equal_to_pycocoevalcap(texts, candidate_count):
    """The first `candidate_count` captions of each image are scored against the rest. END counts as a word."""
    vocabulary = Vocabulary.build(
        Vocabulary.count_pretokens(text for group in texts for text in group), TextSettings(max_words=5)
    )
    token_ids = TokenizedCaptions(texts, vocabulary).get_padded_batch(np.arange(len(texts)))
    captions = token_ids[:, :candidate_count]
    references = token_ids[:, candidate_count:]
    cider = CiderD(references.split(16))
    words = [[" ".join([*tokenize(text), "<end>"]) for text in group] for group in texts]
    ground_truth = {image: group[candidate_count:] for image, group in enumerate(words)}
    for column in range(candidate_count):
        results = {image: [group[column]] for image, group in enumerate(words)}
        expected_cider = Cider().compute_score(ground_truth, results)
        expected_bleu = Bleu().compute_score(ground_truth, results, 0)
        assert min(expected_cider[0], expected_bleu[0][3]) > 0.02
        np.testing.assert_allclose(cider(captions, references)[:, column], expected_cider[1], rtol=1e-4, atol=1e-6)
        np.testing.assert_allclose(compute_bleu(captions, references)[:, column], expected_bleu[1][3], rtol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_rewards_equal_pycocoevalcap_on_repetitive_captions_of_any_length(seed):
    rng = random.Random(seed)

    def sample_caption():
        return " ".join(rng.choices("abcdefghij", [30, 12, 6, 3, 2, 1, 1, 1, 1, 1], k=rng.randint(1, 14)))

    assert_equal_to_pycocoevalcap([[sample_caption() for _ in range(3 + rng.randint(1, 6))] for _ in range(60)], 3)


def test_rewards_equal_pycocoevalcap_on_flickr8k(real_data):
    examples = read_captions(real_data / "flickr8k", DataSettings()).split("val")
    assert_equal_to_pycocoevalcap([example.captions for example in examples], 1)


def test_captions_without_matching_ngrams_score_zero():
    references = torch.tensor([[[FIRST_WORD, END]], [[FIRST_WORD + 1, END]]])
    captions = torch.full((2, 3, 1), FIRST_WORD + 2)
    assert CiderD([references])(captions, references).tolist() == [[0] * 3] * 2
    assert compute_bleu(captions, references).max() < 1e-6


def test_matching_end_token_increases_cider():
    a, b, c, d, e = range(FIRST_WORD, FIRST_WORD + 5)
    references = torch.tensor([[[a, b, c, END]], [[d, e, END, PAD]]])
    complete_score, truncated_score = CiderD([references])(
        torch.tensor([[[a, b, c, END], [a, b, c, PAD]]]), references[:1]
    )[0]
    assert complete_score > truncated_score
