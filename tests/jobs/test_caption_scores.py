"""`caption --scores`."""

import csv
import json
from dataclasses import replace

import pytest
import torch
from pyarrow import parquet

from captionry import Captioner, CaptionryError
from captionry.bundle import Bundle
from captionry.models.confidence import ConfidenceModel
from captionry.storage.paths import Location
from captionry_jobs import caption
from captionry_jobs.caption import caption_files
from captionry_jobs.cli import main

READERS = {
    "jsonl": lambda file: [json.loads(line) for line in file.read_text().splitlines()],
    "json": lambda file: json.loads(file.read_text()),
    "csv": lambda file: list(csv.DictReader(file.read_text("utf-8-sig").splitlines())),
    "parquet": lambda file: parquet.read_table(file).to_pylist(),
}


def save_calibrated_model(toy_models, directory, seed):
    bundle = Bundle.load(toy_models.first)
    confidence = ConfidenceModel(len(bundle.vocabulary), bundle.shape.pooled)
    confidence.weight.normal_(std=0.05, generator=torch.Generator().manual_seed(seed))
    replace(bundle, confidence=confidence).save(Location.from_uri(directory))
    return directory


@pytest.fixture
def photos(toy_models, tmp_path):
    files = [tmp_path / f"{index}.jpg" for index in range(3)]
    for file, content in zip(files, toy_models.photos, strict=False):
        file.write_bytes(content)
    return files


def test_scores_in_every_output_format_match_captioner(toy_models, photos, tmp_path, capsys):
    model = save_calibrated_model(toy_models, tmp_path / "model", seed=0)
    captioner = Captioner.load(model)
    expected = [captioner.best(photo, n=1)[0] for photo in photos]
    assert len({candidate.confidence for candidate in expected}) == 3
    for suffix, read_rows in READERS.items():
        caption_files(photos, model, tmp_path / f"rows.{suffix}", scores=True)
        for row, candidate in zip(read_rows(tmp_path / f"rows.{suffix}"), expected, strict=True):
            assert float(row["confidence"]) == pytest.approx(candidate.confidence, abs=1e-4)
            assert float(row["log_probability"]) == pytest.approx(candidate.log_probability, abs=1e-4)

    assert main(["caption", str(photos[0]), "--model", str(model), "--scores"]) == 0
    _, text, _, confidence = capsys.readouterr().out.rstrip("\n").split("\t")
    assert text == expected[0].caption
    assert float(confidence) == pytest.approx(expected[0].confidence, abs=1e-3)


def test_cached_scores_are_invalidated_by_new_confidence_model(toy_models, photos, tmp_path, monkeypatch):
    def caption_rows(scores):
        rows = []
        caption_files(photos, tmp_path / "model", rows.append, scores=scores, store=tmp_path / "store")
        return rows

    monkeypatch.setattr(caption, "_CACHE_BATCH_SIZE", 1)
    save_calibrated_model(toy_models, tmp_path / "model", seed=0)
    assert [row["caption"] for row in caption_rows(scores=False)] == toy_models.captions["first"][:3]
    first_rows = caption_rows(scores=True)
    assert caption_rows(scores=True) == first_rows
    save_calibrated_model(toy_models, tmp_path / "model", seed=1)
    assert caption_rows(scores=True)[0]["confidence"] != first_rows[0]["confidence"]


def test_uncalibrated_model_gives_null_confidence(toy_models, photos):
    rows = []
    caption_files(photos, toy_models.first, rows.append, scores=True)
    assert [(row["confidence"], row["log_probability"] < 0) for row in rows] == [(None, True)] * 3
    with pytest.raises(CaptionryError, match="only the caption"):
        caption_files(photos, toy_models.first, sidecars=True, scores=True)
