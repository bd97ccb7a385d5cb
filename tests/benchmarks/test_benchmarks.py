"""That the benchmarks compare like with like. Nothing here is timed."""

from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import baselines, generated, interleaving, judgments, measure, precision
from benchmarks.chair import Chair
from captionry.config.sections import DataSettings
from captionry.data import Example, read_dataset
from captionry.metrics.token_scores import CiderD
from captionry.text.vocabulary import PAD
from support.benchmark_worker import count_suspended_processes
from support.factories import build_toy_plan


def test_generated_data_matches_flickr8k_proportions(tmp_path):
    dataset = read_dataset(generated.write_dataset(tmp_path, 400, (32, 32)), DataSettings())
    assert [len(dataset.split(split)) for split in ("train", "val", "test")] == [300, 50, 50]
    assert not dataset.skipped
    assert len({Path(path).read_bytes() for path in dataset.examples.iterate_column("path")}) == 400
    assert sum(len(caption.split()) for caption in dataset.iterate_training_captions()) / (300 * 5) == pytest.approx(
        11, abs=0.5
    )


def test_reward_matches_baseline(tmp_path):
    references = build_toy_plan(tmp_path).splits["train"].captions.get_padded_batch(torch.arange(16).numpy(), 12)
    samples = references.roll(1, 0)[:, :1]
    samples[::2] = references[::2, :1]
    expected = torch.from_numpy(baselines.coco_cider(samples, references))
    assert expected.max() > 1
    assert (samples == PAD).any()
    torch.testing.assert_close(
        CiderD([references])(samples, references).flatten().double(), expected, atol=1e-4, rtol=0
    )


def test_run_function_returns_results_or_raises():
    assert measure.run_function(dict, [("rate", 1.5)]).results == {"rate": 1.5}
    with pytest.raises(SystemExit, match="invalid literal"):
        measure.run_function(int, "x")


def test_idle_process_trees_are_suspended():
    first, second = interleaving.run_interleaved([count_suspended_processes] * 2)
    assert (first["frozen"], second["frozen"]) == ([0, 2], [2, 2])


def test_rated_caption_is_excluded_from_references():
    examples = [Example(name, name, [f"{name} one", f"{name} two"], "test") for name in "ab"]
    rated = judgments.RatedPairs.parse("a\ta#1\t4\t4\t3\r\na\tb#0\t1\t1\t2\r\n", examples)
    assert rated.captions == ["a two", "b one"]
    assert rated.references == [["a one"], ["a one", "a two"]]
    assert (rated.compute_tau(np.array([1, 0])), rated.compute_tau(np.array([0, 1]))) == (1, -1)


def test_chair_counts_absent_classes(tmp_path):
    (tmp_path / "synonyms.txt").write_text("person, man, baby\ndog, puppy\nhot dog\nelephant\nbus\nknife, knive\n")
    (tmp_path / "objects.json").write_text('{"a": ["hot dog"], "b": []}')
    chair = Chair(tmp_path / "synonyms.txt", tmp_path / "objects.json")
    caption = "Two men, puppies, hot dogs, buses, knives and a baby elephant."
    assert chair.find_classes(caption) == ["person", "dog", "hot dog", "bus", "knife", "elephant"]
    examples = [Example("a", "a", ["a man eats"]), Example("b", "b", ["a bus"])]
    assert chair.compute_scores(examples, ["a man with a hot dog", "a dog on a bus"]) == (0.5, 0.25)


def test_emulated_bfloat16_matches_autocast():
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 64)
    values = torch.randn(16, 64)
    with torch.autocast("cpu", torch.bfloat16):
        with precision.Bfloat16Products():
            emulated = layer(values)
        assert (emulated == layer(values)).float().mean() > 0.99
