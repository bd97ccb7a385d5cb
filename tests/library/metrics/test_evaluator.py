"""Intervals, the paired test, the human baseline and caption statistics."""

import numpy as np
import pytest
from nltk.translate import bleu_score
from pycocoevalcap.bleu.bleu import Bleu
from scipy import stats

from captionry.config.sections import DataSettings
from captionry.data import Example, read_captions
from captionry.metrics.bootstrap import compute_intervals, run_paired_test
from captionry.metrics.caption_statistics import compute_caption_statistics, compute_sentence_bleu
from captionry.metrics.evaluator import CaptionEvaluator
from captionry.metrics.image_statistics import PerImageStatistics, compute_corpus_scores

WORDS = list("abcdefghijklmnop")
REFERENCE_WORDS = np.random.default_rng(0).choice(WORDS, (200, 9))


def simulate_system(error_rate, seed):
    rng = np.random.default_rng(seed)
    generated = np.where(
        rng.random(REFERENCE_WORDS.shape) < error_rate, rng.choice(WORDS, REFERENCE_WORDS.shape), REFERENCE_WORDS
    )
    captions = [" ".join(words[: rng.integers(5, 10)]) for words in generated]
    return PerImageStatistics(captions, [[" ".join(words), " ".join(words[2:])] for words in REFERENCE_WORDS])


def test_resampled_bleu_matches_pycocoevalcap():
    statistics = simulate_system(0.3, 1)
    indices = np.random.default_rng(0).integers(200, size=200)
    ground_truth = dict(enumerate(statistics.ground_truth[index] for index in indices))
    results = dict(enumerate(statistics.results[index] for index in indices))
    actual = list(compute_corpus_scores(statistics.rows[indices].sum(0)).values())[:4]
    assert actual == pytest.approx(Bleu(4).compute_score(ground_truth, results, verbose=0)[0], rel=1e-9)


def test_intervals_match_standard_error():
    statistics = simulate_system(0.3, 1)
    intervals = compute_intervals(statistics)
    error = stats.sem(statistics.cider)
    assert intervals["CIDEr"] == pytest.approx(
        stats.norm.interval(0.95, statistics.cider.mean(), error), abs=0.25 * error
    )
    assert all(intervals[name][0] < value < intervals[name][1] for name, value in statistics.compute_scores().items())


@pytest.mark.parametrize("error_rate", [0.3, 0.27, 0.2])
def test_paired_test_matches_paired_t_test(error_rate):
    first = simulate_system(0.3, 1)
    second = simulate_system(error_rate, 2)
    result = run_paired_test(first, second)["CIDEr"]
    expected = stats.ttest_rel(second.cider, first.cider)
    assert result["p"] == pytest.approx(expected.pvalue, abs=0.02)
    assert result["interval"] == pytest.approx(list(expected.confidence_interval()), abs=0.05)


def test_paired_test_of_identical_systems_has_p_value_1():
    for result in run_paired_test(simulate_system(0.3, 1), simulate_system(0.3, 1)).values():
        assert (result["p"], result["difference"], result["interval"]) == (1, 0, pytest.approx([0, 0]))


def test_caption_statistics_match_expected_values():
    captions = ["A dog runs.", "a dog runs", "a cat with a", "on a mat on a mat"]
    assert compute_caption_statistics(captions, {("a", "dog", "runs")}) == {
        "length": 4,
        "words_used": 7,
        "distinct_2": 8 / 12,
        "distinct_3": 6 / 8,
        "copied": 0.5,
        "bad_endings": 0.25,
        "repeats": 0.25,
        "repeated_words": 0.25,
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", range(8))
def test_sentence_bleu_matches_nltk(method):
    caption = "a dog runs fast on grass"
    reference = "a dog runs on the grass"
    smoothing = getattr(bleu_score.SmoothingFunction(), f"method{method}")
    expected = bleu_score.sentence_bleu([reference.split()], caption.split(), smoothing_function=smoothing)
    assert compute_sentence_bleu([caption.title() + ".", "cats"], [[reference]] * 2, method) == pytest.approx(
        expected / 2
    )
    assert compute_sentence_bleu(["grass a"], [[reference]], method) < 0.1


def test_human_baseline_uses_only_images_with_multiple_references():
    examples = [Example("", 0, texts) for texts in (["a b", "c d"], ["e f"], ["g h", "i j"])]
    human = CaptionEvaluator(examples, []).evaluate_human_baseline()
    assert (human["images"], human["scores"]["CIDEr"]) == (2, 0)
    assert CaptionEvaluator(examples[:2], []).evaluate_human_baseline() is None


def test_human_baseline_on_flickr8k(real_data):
    human = CaptionEvaluator(
        read_captions(real_data / "flickr8k", DataSettings()).split("test"), []
    ).evaluate_human_baseline()["scores"]
    assert [human["Bleu_1"], human["Bleu_4"], human["CIDEr"]] == pytest.approx([0.636, 0.209, 0.789], abs=0.003)
