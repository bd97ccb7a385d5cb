import json
import logging
import shutil

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from captionry import CaptionryError
from captionry.config.sections import DataSettings
from captionry.data import Example, read_captions
from captionry.metrics.coco import compute_all_scores
from captionry.metrics.image_statistics import PerImageStatistics
from captionry.metrics.results_files import read_results, write_results
from captionry.storage.paths import Location

needs_java = pytest.mark.skipif(not shutil.which("java"), reason="needs Java")

CAPTIONS = ["A dog runs on the grass.", "two cats sleep on a bed"]
REFERENCES = [["a dog runs on the grass"], ["Two cats sleep on a bed .", "some cats"]]
EXAMPLES = [Example("a/7.jpg", 1, []), Example("b/cat.jpg", 2, [])]


def test_missing_java_skips_only_meteor(monkeypatch):
    monkeypatch.setenv("PATH", "")
    scores = compute_all_scores(PerImageStatistics(CAPTIONS, REFERENCES), meteor=True)
    assert list(scores) == ["Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "ROUGE_L", "CIDEr"]
    assert scores["Bleu_4"] == pytest.approx(1)


@needs_java
@pytest.mark.parametrize(
    ("captions", "min_score", "max_score"),
    [(CAPTIONS, 0.999999, 1), (["a dog runs", "two cats"], 0.1, 0.5)],
    ids=["exact", "partial"],
)
def test_meteor_scores_exact_and_partial_matches(captions, min_score, max_score):
    scores = compute_all_scores(PerImageStatistics(captions, REFERENCES), meteor=True)
    assert min_score <= scores["METEOR"] <= max_score


@pytest.mark.parametrize("script", ["exit 1", "while read line; do echo nonsense; done"])
def test_failing_java_skips_only_meteor(tmp_path, monkeypatch, caplog, script):
    caplog.set_level(logging.INFO, "captionry")
    (tmp_path / "java").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    scores = compute_all_scores(PerImageStatistics(CAPTIONS, REFERENCES), meteor=True)
    assert scores == compute_all_scores(PerImageStatistics(CAPTIONS, REFERENCES))
    assert "failed" in caplog.messages[-1]


@needs_java
@pytest.mark.parametrize(("name", "split"), [("flickr8k", "val"), ("coco-mini", "all")])
def test_scores_match_java_tokenizer_within_0_3_points(real_data, name, split):
    groups = [example.captions for example in read_captions(real_data / name, DataSettings()).split(split)]
    annotations = {index: [{"caption": text} for text in group] for index, group in enumerate(groups)}
    tokenized = PTBTokenizer().tokenize(annotations)
    ground_truth = {index: group[1:] for index, group in tokenized.items()}
    results = {index: group[:1] for index, group in tokenized.items()}
    expected = [
        *Bleu().compute_score(ground_truth, results)[0],
        *(scorer.compute_score(ground_truth, results)[0] for scorer in (Rouge(), Cider())),
    ]
    scores = compute_all_scores(PerImageStatistics([group[0] for group in groups], [group[1:] for group in groups]))
    assert list(scores.values()) == pytest.approx(expected, abs=0.003)


def write_results_file(tmp_path, ids):
    entries = [{"image_id": image_id, "caption": f"of {image_id}"} for image_id in ids]
    (tmp_path / "r.json").write_text(json.dumps(entries), "utf-8-sig")
    return Location.from_uri(tmp_path / "r.json")


@pytest.mark.parametrize("ids", [[2, 1], ["2", "1"], ["b/cat.jpg", "7.jpg"], ["cat", "/photos/7.jpg"]])
def test_results_match_images_by_id_or_file_name(tmp_path, ids):
    pairs = read_results(write_results_file(tmp_path, ids), EXAMPLES)
    assert pairs == [(EXAMPLES[0], f"of {ids[1]}"), (EXAMPLES[1], f"of {ids[0]}")]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1], "no caption: 2"),
        ([1, 2, 3], "this split: 3"),
        ([1, 2, "7.jpg"], "Duplicate ids: 7.jpg"),
        ([], "one or more"),
    ],
)
def test_mismatched_results_raise(tmp_path, ids, message):
    with pytest.raises(CaptionryError, match=message):
        read_results(write_results_file(tmp_path, ids), EXAMPLES)


def test_partial_results_round_trip(tmp_path):
    write_results(Location.from_uri(tmp_path / "r.json"), EXAMPLES[1:], ["un café"])
    assert read_results(Location.from_uri(tmp_path / "r.json"), EXAMPLES, partial=True) == [(EXAMPLES[1], "un café")]
