"""Comparing, listing and ensembling two different models that are trained on the data set of the demo."""

import json
import re
from pathlib import Path

import gymnasium
import httpx
import pytest
from safetensors.torch import load_file

import captionry.environment  # noqa: F401  registers the environment
from captionry import Captioner
from captionry.config.sections import DataSettings
from captionry.data import read_dataset
from captionry.data.synthetic import draw_images
from captionry.recipe import load_recipe
from captionry_jobs.score import score
from support.commands import Command
from support.commands import captionry as run_command
from support.factories import write_sentence_encoder

RECIPE = """
extends: demo
encoder: {{grid: 3, resize: 240, views: 2}}
text: {{glove: {glove}, freeze_glove: true}}
generator: {{kind: text-guided, width: 96, neighbours: 8, consensus: 8, guidance_captions: 2, sentence_encoder: {bert}}}
attributes: {{batch_size: 16}}
mle: {{epochs: 6, learning_rate: 1e-2, scheduled_sampling: 0.25}}
discriminator: {{kind: cnn, epochs: 1}}
gan: {{epochs: 1}}
"""


@pytest.fixture(scope="module")
def guided_run(demo, tmp_path_factory):
    """A text-guided run with frozen word vectors, the CNN discriminator, and other features than the demo's."""
    directory = tmp_path_factory.mktemp("guided")
    glove = directory / "glove.txt"
    bert = write_sentence_encoder(directory / "bert")
    glove.write_text("red 0.25 -0.5\nblue -0.5 0.25\n")
    (directory / "recipe.yaml").write_text(RECIPE.format(glove=glove, bert=bert))
    arguments = ["run", demo.data, "--recipe", directory / "recipe.yaml", "--store", demo.store]
    run_command(*arguments, "--out", directory / "runs" / "guided")
    # Only this bundle stores the training captions, which reranking requires.
    run_command(*arguments, "--out", directory / "reranking", "--set", "decoding.rerank=true")
    glove.unlink()
    (directory / "bert").rename(directory / "moved")
    return directory / "runs" / "guided"


def read_report_json(run):
    return json.loads((run / "report.json").read_text())


def read_predictions(demo, results_file):
    paths = {example.image_id: example.path for example in read_dataset(demo.data, DataSettings()).examples}
    rows = json.loads(results_file.read_text())
    return [paths[row["image_id"]] for row in rows], [row["caption"] for row in rows]


@pytest.mark.slow
def test_guided_run_has_every_phase_and_keeps_frozen_vectors(guided_run):
    assert list(read_report_json(guided_run)["phases"]) == ["attributes", "mle", "discriminator", "gan"]
    assert read_report_json(guided_run)["vocabulary"]["glove"]["words"] == 2
    embedding_prefixes = load_file(guided_run / "model" / "weights.safetensors")["embedding.weight"][:, :3].tolist()
    assert [0.25, -0.5, 0] in embedding_prefixes


@pytest.mark.slow
def test_guided_bundle_reproduces_the_predictions_of_its_run(demo, guided_run):
    files, expected = read_predictions(demo, guided_run / "predictions" / "test.json")
    assert Captioner.load(guided_run).caption(files) == expected


@pytest.mark.slow
def test_runs_and_compare_match_the_reports(demo, guided_run):
    scores = [read_report_json(run)["scores"]["val"]["CIDEr"] for run in (demo.run, guided_run)]
    summaries = json.loads(run_command("runs", demo.run, guided_run.parent, "--json").stdout)
    assert [run["scores"]["val"]["CIDEr"] for run in summaries] == sorted(scores, reverse=True)
    assert re.search(r"generator\.kind.*\n(.*\n)?.* text-guided ", run_command("runs", demo.run, guided_run).stdout)
    result = json.loads(run_command("compare", demo.run, guided_run, demo.data, "--json").stdout)["CIDEr"]
    assert [result["first"], result["second"]] == pytest.approx(scores)


@pytest.mark.slow
def test_ensemble_captions_match_in_evaluate_caption_and_http(demo, guided_run, tmp_path):
    models = ["--model", demo.run, "--model", guided_run]
    options = ["--store", demo.store, "--output", tmp_path / "p.json", "--no-meteor", "--details", "--sentence-bleu", 1]
    stdout = run_command("evaluate", demo.data, *models, *options).stdout
    assert all(label in stdout for label in ("95% interval", "Sentence_Bleu_4", "one person", "Copied from training"))
    header, score_row = (line.split() for line in stdout.splitlines()[:2])
    printed_scores = dict(zip(header[2:], score_row[1:], strict=True))  # after "Scores x100" and "test"
    expected_scores = score(tmp_path / "p.json", demo.data, meteor=False, smoothing=1)
    assert printed_scores == {name: f"{100 * value:.1f}" for name, value in expected_scores.items()}

    files, expected = read_predictions(demo, tmp_path / "p.json")
    files = files[:8]
    expected = expected[:8]
    assert [line.split("\t")[1] for line in run_command("caption", *files, *models).stdout.splitlines()] == expected

    with Command("serve", demo.run, guided_run, "--ensemble", "--port", 0) as server:
        server.wait_for("until Ctrl-C")
        with httpx.Client(base_url=re.search(r"http://\S+", server.stderr)[0], timeout=60, trust_env=False) as client:
            answers = [client.post("/caption", content=Path(file).read_bytes()).json() for file in files]
        assert [answer["caption"] for answer in answers] == expected
        server.press_ctrl_c()
        server.finish()


@pytest.mark.slow
def test_reranking_captions_unseen_images(guided_run):
    images = draw_images(20, "reranked")
    captions = Captioner.load(guided_run.parents[1] / "reranking").caption([image.png for image in images], rerank=True)
    assert sum(image.is_described_by(caption) for image, caption in zip(images, captions, strict=True)) >= 14


def test_compare_finds_no_difference_between_a_run_and_itself(demo):
    assert re.search(r"CIDEr .* \+0\.0 .* 1\.0000", run_command("compare", demo.run, demo.run, demo.data).stdout)


def test_compare_subtracts_the_first_score_from_the_second(demo, tmp_path):
    rows = json.loads((demo.run / "predictions" / "val.json").read_text())
    (tmp_path / "worse.json").write_text(json.dumps([row | {"caption": "unrelated"} for row in rows]))
    result = json.loads(run_command("compare", demo.run, tmp_path / "worse.json", demo.data, "--json").stdout)["CIDEr"]
    cider = read_report_json(demo.run)["scores"]["val"]["CIDEr"]
    assert [result["first"], result["second"], result["difference"]] == pytest.approx([cider, 0, -cider])
    assert result["interval"][1] < 0
    assert result["p"] < 0.01


def test_environment_uses_the_stages_of_a_run(demo):
    environment = gymnasium.make("captionry/Caption-v0", data=demo.data, recipe=load_recipe("demo"), store=demo.store)
    environment.reset(seed=0)
    environment.step(environment.unwrapped.words.index("red"))
    _, reward, is_terminated, _, info = environment.step(0)
    assert (is_terminated, info["caption"]) == (True, "red")
    assert reward == pytest.approx(0.1 * info["D"] + 0.9 * info["Q"])


@pytest.mark.slow
def test_siglip_retrieval_beats_random_recall(demo):
    options = ["--model", demo.run, "--store", demo.store, "--retrieval", "--no-meteor", "--json"]
    result = json.loads(run_command("evaluate", demo.data, *options).stdout)
    random_recall = 5 / read_report_json(demo.run)["data"]["splits"]["test"]["images"]
    assert min(result["qualities"]["own_image_5"], result["human"]["qualities"]["own_image_5"]) > 4 * random_recall
