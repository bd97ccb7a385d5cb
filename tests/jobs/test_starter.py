import json
import shutil
import statistics

import pytest
import torch

from captionry import Captioner, CaptionryError, starter
from captionry.bundle import Bundle
from captionry.decoding import decode
from captionry.encoders.features import Features
from captionry.recipe import load_recipe
from captionry_jobs.cli.arguments import load_recipe_option
from captionry_jobs.cli.argv import build_argv
from captionry_jobs.cli.parser import build_parser
from captionry_jobs.score import score
from support.clients import run_server
from support.commands import captionry


def test_starter_captions_match_golden_output():
    bundle = Bundle.load("starter")
    values = torch.arange(3 * bundle.shape.values).view(3, -1) ** 2 % 101 / 50 - 1
    tokens = decode(bundle.generator, Features.from_flat(values.half(), bundle.shape), bundle.recipe.decoding, 40)
    assert list(map(bundle.vocabulary.to_text, tokens.tolist())) == [
        "a person is standing in front of a display",
        "a man in a blue shirt is holding a sign",
        "a woman in a blue shirt is standing in front of a brick wall",
    ]


def test_starter_is_default_recipe_under_16_megabytes():
    assert Bundle.load("starter").recipe == load_recipe()
    assert sum(file.stat().st_size for file in starter.DIRECTORY.iterdir()) < 16e6


def test_caption_defaults_to_starter(real_data, tmp_path):
    command = captionry("caption", real_data / "photos", "--scores", "--output", tmp_path / "rows.jsonl")
    assert "Using the starter model" in command.stderr
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert statistics.fmean(row["confidence"] for row in rows) == pytest.approx(0.75, abs=0.1)
    results = [{"image_id": row["image"].rpartition("/")[2], "caption": row["caption"]} for row in rows]
    (tmp_path / "results.json").write_text(json.dumps(results))
    scores = score(tmp_path / "results.json", real_data / "flickr8k", split="val", partial=True, meteor=False)
    assert scores["CIDEr"] > 0.7


@pytest.mark.slow
def test_serve_defaults_to_starter(real_data):
    photo = min((real_data / "photos").glob("*.jpg"))
    (expected,) = Captioner.load().best(photo, n=1)
    with run_server() as (command, client):
        answer = client.post("/caption", content=photo.read_bytes()).json()
        assert "Using the starter model" in command.stderr
    assert answer["model"] == "starter"
    assert answer["caption"] == expected.caption
    assert answer["confidence"] == pytest.approx(expected.confidence, abs=1e-3)


def test_directory_named_starter_is_ambiguous(tmp_path, monkeypatch):
    shutil.copytree(starter.DIRECTORY, tmp_path / "starter" / "model")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CaptionryError, match=r"use \./starter"):
        Bundle.load("starter")
    assert load_recipe(overrides={"init": "./starter"}).init == str(tmp_path / "starter")


def test_submit_keeps_starter_name():
    arguments = build_parser().parse_args(["run", "data", "--out", "out", "--init", "starter"])
    assert "--init=starter" in build_argv(arguments)
    assert load_recipe_option(arguments).init == "starter"
