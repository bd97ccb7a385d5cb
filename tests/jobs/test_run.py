"""`captionry run` as a subprocess, on the data set of the demo."""

import json
import shutil
import signal
import socket
import time

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

from captionry import Captioner
from captionry.data.synthetic import draw_images
from captionry.storage.paths import Location
from support.commands import Command, captionry
from support.factories import build_noise_image, write_flickr
from support.layouts import encode_parquet, encode_tar, write_files


def build_run_arguments(demo, out, store=None):
    return ["run", demo.data, "--out", out, "--recipe", "demo", "--store", store or demo.store]


def load_weights(run_directory):
    return load_file(run_directory / "model" / "weights.safetensors")


def test_repeated_run_computes_nothing_and_starts_no_ray(demo, tmp_path):
    stages = Location.from_uri(demo.store / "stages")
    stage_files = stages.list_files()
    stderr = captionry(*build_run_arguments(demo, tmp_path)).stderr
    assert "Every phase is in the store" in stderr
    assert stages.list_files() == stage_files
    # Connecting to Ray creates ray.log, as it did for the demo.
    assert (demo.run.parent / "ray.log").exists()
    assert not (tmp_path / "ray.log").exists()
    torch.testing.assert_close(load_weights(tmp_path), load_weights(demo.run), rtol=0, atol=0)
    assert {directory.name for directory in (tmp_path / "tensorboard").iterdir()} == {"mle", "discriminator", "gan"}


@pytest.mark.faults
def test_run_resumes_exactly_after_ctrl_c_and_killed_processes(demo, tmp_path):
    shutil.copytree(demo.store / "features", tmp_path / "store" / "features")
    arguments = build_run_arguments(demo, tmp_path / "run", tmp_path / "store")
    with Command(*arguments) as command:
        command.wait_for("MLE epoch 2/")
        command.press_ctrl_c()
        assert command.finish(130).stderr.endswith("Interrupted.\n")
    with Command(*arguments) as command:
        command.wait_for("Resuming MLE")
        command.wait_for("MLE epoch 5/")
        command.named("RayTrainWorker")[-1].kill()
        command.wait_for("Starting again from what is stored")
        command.wait_for("Discriminator epoch 1/")
        command.process.kill()
        command.finish(-signal.SIGKILL)
    stderr = captionry(*arguments).stderr
    assert "The mle phase is in the store" in stderr
    assert "GAN/SCST epoch 1/" in stderr
    torch.testing.assert_close(load_weights(tmp_path / "run"), load_weights(demo.run), rtol=0, atol=0)


def test_ctrl_c_during_ray_startup_leaves_no_process(demo, tmp_path):
    with Command(*build_run_arguments(demo, tmp_path / "run", tmp_path / "store")) as command:
        command.wait_for("Starting Ray")
        while command.process.poll() is None and not any(child.name() == "raylet" for child in command.processes()):
            time.sleep(0.05)
        command.press_ctrl_c()
        command.finish(130)


@pytest.mark.slow
def test_another_recipe_replaces_the_demo_model_only_with_overwrite(demo, tmp_path):
    out = shutil.copytree(demo.run, tmp_path / "run")
    (out / "notes.txt").write_text("user content")
    arguments = [*build_run_arguments(demo, out), "--set", "gan.epochs=0"]
    assert "--overwrite" in captionry(*arguments, status=1).stderr
    assert (out / "report.json").read_text() == (demo.run / "report.json").read_text()
    captionry(*arguments, "--overwrite")
    assert list(json.loads((out / "report.json").read_text())["phases"]) == ["mle"]
    assert {file.name for file in (out / "predictions").iterdir()} == {"val.json", "val-mle-greedy.json", "test.json"}
    assert (out / "notes.txt").read_text() == "user content"


def test_locked_output_directory_is_rejected(demo, tmp_path):
    with FileLock(tmp_path / ".lock"):
        assert "Another command" in captionry(*build_run_arguments(demo, tmp_path), status=1).stderr


def test_unreachable_cluster_address_is_rejected(demo, tmp_path):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_socket.getsockname()[1]}"
        command = captionry(
            *build_run_arguments(demo, tmp_path / "run", tmp_path / "store"), "--address", address, status=1
        )
    assert f"Cannot reach Ray at '{address}'" in command.stderr


def test_evaluate_and_score_match_the_report(demo, tmp_path):
    expected = json.loads((demo.run / "report.json").read_text())["scores"]["test"]
    options = ["--split", "test", "--json", "--no-meteor"]
    evaluated = captionry(
        "evaluate", demo.data, "--model", demo.run, "--store", demo.store, "--output", tmp_path / "p.json", *options
    )
    assert json.loads(evaluated.stdout) == expected
    assert (tmp_path / "p.json").read_text() == (demo.run / "predictions" / "test.json").read_text()
    assert json.loads(captionry("score", tmp_path / "p.json", demo.data, *options).stdout) == expected


@pytest.mark.slow
def test_run_on_one_cpu_extracts_only_changed_images(tmp_path):
    images = write_flickr(tmp_path / "data", 30) / "Flicker8k_Dataset"
    (images / "3.jpg").write_text("not a picture")
    arguments = [tmp_path / "data", "--recipe", "demo", "--store", tmp_path / "store"]
    one_cpu_env = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}
    extraction = captionry("extract", *arguments, env=one_cpu_env)
    assert "29 images (29 new)" in extraction.stdout
    assert "3.jpg (not an image" in extraction.stderr
    assert "(0 new)" in captionry("extract", *arguments).stdout
    build_noise_image(seed=99).save(images / "4.jpg")
    stderr = captionry("run", *arguments, "--out", tmp_path / "run", "--set", "mle.epochs=1", env=one_cpu_env).stderr
    assert "on 1 x 1 CPU for 1 image" in stderr
    assert "The test split is not official" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "gan.lamda=1"], "Did you mean 'lambda'"),
        (["--set", "workers=3"], "workers=3 needs 3 CPUs, but Ray has 2"),
        (["--set", "encoder.name=nobody/nothing"], "Cannot download the encoder nobody/nothing"),
        (["--images", "/no/such/path"], "There is no directory /no/such/path"),
        (["--store", "/dev/null/store"], "Cannot write to the store"),
    ],
)
def test_invalid_option_fails_before_extraction(demo, tmp_path, options, message):
    env = {"HF_HUB_OFFLINE": "1", "RAY_OVERRIDE_RESOURCES": '{"CPU": 2}'}
    command = captionry(*build_run_arguments(demo, tmp_path / "run", tmp_path / "store"), *options, status=1, env=env)
    assert message in command.stderr.splitlines()[-1]
    assert not list(tmp_path.glob("store/features/*/*"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["webdataset", "parquet"])
def test_run_learns_subword_captions_from_packed_images(tmp_path, layout):
    def format_product_caption(image):
        return f"ACME {image.colour} {image.shape}, 500ml"

    images = draw_images(400, layout)
    if layout == "webdataset":
        members = {}
        for index in reversed(range(len(images))):
            members[f"{index}.png"] = images[index].png
            members[f"{index}.txt"] = format_product_caption(images[index])
        files = {"00000.tar": encode_tar(members)}
    else:
        rows = [
            {"image": {"bytes": image.png, "path": None}, "text": format_product_caption(image)} for image in images
        ]
        files = {"x.parquet": encode_parquet(rows, row_group_size=50)}
    write_files(tmp_path / "data", files)
    options = ["--recipe", "demo", "--set", "text.vocabulary=subwords", "--set", "mle.epochs=20"]
    captionry("run", "data", "--out", "out", "--store", "store", *options, cwd=tmp_path)
    unseen_images = draw_images(20, "new")
    captions = Captioner.load(tmp_path / "out").caption([image.png for image in unseen_images])
    pairs = zip(captions, unseen_images, strict=True)
    assert sum(caption == format_product_caption(image) for caption, image in pairs) >= 14
    assert "data:image/jpeg" in (tmp_path / "out" / "report.html").read_text()
