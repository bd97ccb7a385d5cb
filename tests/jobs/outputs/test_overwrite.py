"""The overwrite rule of every output, and the caption files and printed rows of `caption`."""

import json
import os
import shutil
import signal
import uuid

import pytest
import yaml

from captionry import CaptionryError
from captionry.config.sections import DataSettings
from captionry.data import read_dataset
from captionry.storage.paths import Location
from captionry_jobs import demo
from captionry_jobs.caption import caption_files
from captionry_jobs.cli import main, tables
from captionry_jobs.evaluate import evaluate
from captionry_jobs.run import run
from support.servers import BUCKET
from support.trained_runs import read_visible_files


@pytest.fixture
def call_main():
    handler = signal.getsignal(signal.SIGTERM)
    yield lambda *arguments: main(list(map(str, arguments)))
    signal.signal(signal.SIGTERM, handler)


def test_evaluate_replaces_an_existing_file_only_with_overwrite(trained_runs, tmp_path, call_main):
    output = tmp_path / "predictions.json"
    output.write_text("user content")
    events = []
    with pytest.raises(CaptionryError, match="exists"):
        evaluate(trained_runs.data, trained_runs.new, output=output, store=trained_runs.store, progress=events.append)
    assert events == []
    assert output.read_text() == "user content"
    options = ["--model", trained_runs.new, "--store", trained_runs.store, "--no-meteor", "--output", output]
    assert call_main("evaluate", trained_runs.data, *options, "--overwrite") == 0
    assert output.read_bytes() == (trained_runs.new / "predictions" / "test.json").read_bytes()


@pytest.mark.parametrize("alias", ["same", "dot-dot", "file-uri", "symlink", "hardlink"])
@pytest.mark.parametrize("data_name", ["", "Flickr8k.token.txt"])
def test_evaluate_never_replaces_an_input(trained_runs, tmp_path, alias, data_name):
    data = shutil.copytree(trained_runs.data, tmp_path / "data")
    model = shutil.copytree(trained_runs.new, tmp_path / "run")
    inputs = [data / "Flickr8k.token.txt", data / "Flickr_8k.testImages.txt", data / "Flicker8k_Dataset" / "0.jpg"]
    for index, file in enumerate([*inputs, model / "model" / "weights.safetensors", model / "model" / "recipe.yaml"]):
        link = tmp_path / f"{index}.json"
        if alias.endswith("link"):
            (os.symlink if alias == "symlink" else os.link)(file, link)
        spellings = {"same": file, "dot-dot": f"{file.parent}/x/../{file.name}", "file-uri": file.as_uri()}
        expected = file.read_bytes()
        with pytest.raises(CaptionryError, match="is an input"):
            evaluate(data / data_name, model, output=spellings.get(alias, link), overwrite=True)
        assert file.read_bytes() == expected


def test_evaluate_replaces_earlier_predictions_in_the_model_directory(trained_runs, tmp_path):
    model = shutil.copytree(trained_runs.new / "model", tmp_path / "model")
    output = model / "predictions.json"
    for split in ("val", "train"):
        options = {"split": split, "store": trained_runs.store, "meteor": False}
        evaluate(trained_runs.data, model, output=output, overwrite=True, **options)
    assert len(json.loads(output.read_text())) == 12


def test_caption_never_replaces_an_input(trained_runs, tmp_path):
    model = shutil.copytree(trained_runs.new / "model", tmp_path / "model")
    image = shutil.copy(trained_runs.data / "Flicker8k_Dataset" / "0.jpg", tmp_path)
    os.link(image, tmp_path / "rows.csv")
    os.link(model / "recipe.yaml", tmp_path / "0.txt")
    expected = read_visible_files(tmp_path)
    for options in ({"output": model / "vocabulary.json"}, {"output": tmp_path / "rows.csv"}, {"sidecars": True}):
        with pytest.raises(CaptionryError, match="is an input"):
            caption_files(image, model, overwrite=True, **options)
    assert read_visible_files(tmp_path) == expected


def test_caption_never_replaces_its_model_on_s3(s3, trained_runs):
    model = Location.from_uri(f"{BUCKET}/{uuid.uuid4().hex}")
    for name, content in read_visible_files(trained_runs.new / "model").items():
        (model / name).write_bytes(content)
    with pytest.raises(CaptionryError, match="is an input"):
        caption_files(trained_runs.data, str(model), f"{model}/bundle.json", overwrite=True)


def test_run_with_another_recipe_replaces_results_only_with_overwrite(trained_runs, tmp_path, call_main, capsys):
    out = shutil.copytree(trained_runs.old, tmp_path / "run")
    (out / "notes.txt").write_text("user content")
    original_files = read_visible_files(out)
    recipe_file = trained_runs.new / "model" / "recipe.yaml"
    arguments = ["run", trained_runs.data, "--out", out, "--store", trained_runs.store, "--recipe", recipe_file]
    assert call_main(*arguments) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert read_visible_files(out) == original_files

    assert call_main(*arguments, "--overwrite") == 0
    files = read_visible_files(out)
    assert list(json.loads(files["report.json"])["phases"]) == ["mle"]
    assert files["model/weights.safetensors"] == (trained_runs.new / "model" / "weights.safetensors").read_bytes()
    assert {file.name for file in (out / "predictions").iterdir()} == {"val.json", "val-mle-greedy.json", "test.json"}
    assert files["notes.txt"] == b"user content"


def test_run_never_replaces_its_initial_model_or_its_recipe(trained_runs, tmp_path, call_main, capsys):
    out = shutil.copytree(trained_runs.new, tmp_path / "run")
    expected = read_visible_files(out)
    recipe = trained_runs.recipes["new"].with_overrides({"init": str(out)}, "Test")
    with pytest.raises(CaptionryError, match="is an input"):
        run(trained_runs.data, out, recipe=recipe, store=trained_runs.store, overwrite=True)

    (tmp_path / "child.yaml").write_text(yaml.safe_dump({"extends": "run/model/recipe.yaml", "seed": 0}))
    arguments = [trained_runs.data, "--out", out, "--store", trained_runs.store, "--overwrite", "--recipe"]
    for command in ("run", "tune"):
        assert call_main(command, *arguments, tmp_path / "child.yaml", "--set", "gan.epochs=1") == 1
        assert "recipe.yaml is an input" in capsys.readouterr().err
    assert read_visible_files(out) == expected
    assert call_main("run", *arguments, out / "model" / "recipe.yaml") == 0


def test_run_never_replaces_a_caption_file_in_its_output_directory(trained_runs, tmp_path):
    records = [{"image": f"{index}.jpg", "caption": f"A dog, number {index}."} for index in range(20)]
    (tmp_path / "report.json").write_text(json.dumps(records))
    for data in (tmp_path, tmp_path / "report.json"):
        with pytest.raises(CaptionryError, match="is an input"):
            run(data, tmp_path, images=trained_runs.data, recipe=trained_runs.recipes["new"], overwrite=True)
    assert json.loads((tmp_path / "report.json").read_text()) == records


def test_demo_replaces_other_images_only_with_overwrite(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_SPLIT_SIZES", {"train": 2, "val": 1})
    image = Location.from_uri(tmp_path / "data" / "train" / "00001.png")
    image.write_bytes(b"user content")
    with pytest.raises(CaptionryError, match="exists"):
        demo.demo(tmp_path)
    assert read_visible_files(tmp_path) == {"data/train/00001.png": b"user content"}

    demo._write_data(image.parent.parent, overwrite=True)
    file_stats = image.parent.parent.list_files()
    assert len(read_dataset(tmp_path / "data", DataSettings()).examples) == 3
    demo._write_data(image.parent.parent, overwrite=False)
    assert image.parent.parent.list_files() == file_stats


def test_demo_does_not_add_to_another_data_set(tmp_path):
    Location.from_uri(tmp_path / "data" / "captions.csv").write_bytes(b"image,caption")
    with pytest.raises(CaptionryError, match="not part of the demo"):
        demo.demo(tmp_path, overwrite=True)
    assert list(read_visible_files(tmp_path)) == ["data/captions.csv"]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("storage", ["local", "s3"])
def test_sidecars_do_not_shadow_caption_files(trained_runs, tmp_path, request, storage, overwrite):
    if storage == "s3":
        request.getfixturevalue("s3")
    directory = Location.from_uri(f"{BUCKET}/{uuid.uuid4().hex}" if storage == "s3" else tmp_path)
    names = ["0.caption", "1.jpg.txt", "2.jpg.caption", "3.TXT", "4.Caption", "5.JPG.txt"]
    for index in range(len(names) + 1):
        (directory / f"{index}.jpg").write_bytes((trained_runs.data / f"Flicker8k_Dataset/{index}.jpg").read_bytes())
    for name in names:
        (directory / name).write_bytes(b"A human caption.\n")
    existing = directory.list_files().keys()
    assert caption_files(str(directory), trained_runs.new, sidecars=True, overwrite=overwrite) == (1, 0, 6)
    assert directory.list_files().keys() - existing == {"6.txt"}
    assert {(directory / name).read_bytes() for name in names} == {b"A human caption.\n"}


def test_sidecars_do_not_shadow_a_caption_file_created_during_the_command(trained_runs, tmp_path):
    shutil.copy(trained_runs.data / "Flicker8k_Dataset" / "0.jpg", tmp_path)
    caption_files(tmp_path, trained_runs.new, sidecars=True, progress=lambda _: (tmp_path / "0.caption").touch())
    assert not (tmp_path / "0.txt").exists()


def test_control_characters_do_not_break_printed_rows(trained_runs, tmp_path, call_main, capfd):
    for index, name in enumerate(["a\nb.jpg", "c\td.jpg", "e\u2028f.jpg"]):
        shutil.copy(trained_runs.data / "Flicker8k_Dataset" / f"{index}.jpg", tmp_path / name)
    (tmp_path / "not\nan image.jpg").write_text("text")
    assert call_main("caption", tmp_path, "--model", trained_runs.new) == 1
    printed = capfd.readouterr()
    rows = [line.split("\t") for line in printed.out.splitlines()]
    assert [os.path.basename(image) for image, _ in rows] == [r"a\nb.jpg", r"c\td.jpg", r"e\u2028f.jpg"]
    assert r"not\nan image.jpg" in printed.err
    assert tables.format_table([("a\nb", "1"), ("c", "2")]) == "a\\nb  1\nc     2"
