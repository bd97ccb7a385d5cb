"""One search on a private Ray: interrupted, resumed, with a trial that diverges and one that is stopped early."""

import csv
import json
import re
import shutil
import socket
from types import SimpleNamespace

import pytest

from captionry import Captioner
from captionry.data.synthetic import draw_images, write_shapes
from captionry.storage.paths import Location
from support.commands import Command, captionry
from support.listeners import assert_loopback_only, list_listeners

ERROR_MARKER = " [recorded before resuming]"


@pytest.fixture(scope="module")
def search(demo, tmp_path_factory):
    directory = tmp_path_factory.mktemp("search")
    shutil.copytree(demo.store, directory / "store")
    (directory / "search.yaml").write_text("space: {gan.learning_rate: [1e30, 0.3]}\nsampler: grid\nobjective: Bleu_4")
    arguments = ["tune", demo.data, "--recipe", "demo", "--search", "search.yaml", "--store", "store", "--out", "out"]
    arguments += ["--set", "gan.epochs=3", "--set", "gan.samples=2"]
    with Command(*arguments, cwd=directory) as interrupted_command:
        interrupted_command.wait_for("Trial 0, epoch 1")
        listeners = list_listeners(interrupted_command)
        interrupted_command.wait_for("Trial 1 diverged")
        interrupted_command.press_ctrl_c()
        interrupted_command.finish(130)
    # Running trial 1 again would replace its error, and so remove the marker.
    state_file = Location.from_uri(directory / "out" / "search.json")
    state = state_file.read_json()
    state["trials"][1]["error"] += ERROR_MARKER
    state_file.write_json(state)
    resumed_command = captionry(*arguments, cwd=directory)
    report = json.loads((directory / "out" / "report.json").read_text())
    return SimpleNamespace(
        directory=directory,
        out=directory / "out",
        arguments=arguments,
        resumed_command=resumed_command,
        report=report,
        listeners=listeners,
    )


def test_search_listens_on_loopback_only(search):
    assert_loopback_only(search.listeners, "TrialCoordinator")


def test_trial_outcomes_are_recorded_and_no_trial_is_repeated(search):
    trials = search.report["search"]["trials"]
    assert [trial["state"] for trial in trials] == ["finished", "diverged", "stopped"]
    assert [[epochs for epochs, _ in trial["curve"]] for trial in trials] == [[1, 2, 3], [], [1]]
    assert "Lower gan.learning_rate" in trials[1]["error"]
    assert "Trial 0 resumes" in search.resumed_command.stderr
    assert trials[1]["error"].endswith(ERROR_MARKER)
    assert search.report["search"]["times_trained"] == {"gan": 2}


def test_output_is_best_trial_and_only_it_is_evaluated(demo, search):
    best = search.report["search"]["trials"][search.report["search"]["best"]]
    metrics = search.report["scores"]["val"] | search.report["details"]["val"]["qualities"]
    assert {name: best["figures"][name] for name in metrics} == metrics
    stages_directory = search.directory / "store" / "stages"
    new_stages = [stage for stage in stages_directory.iterdir() if not (demo.store / "stages" / stage.name).exists()]
    # The best trial's GAN phase is decoded on val, greedily and with beam search, and on test if it is selected.
    assert 1 <= sum(stage.name.startswith("predictions-") for stage in new_stages) <= 3
    finished_stages = {stage.name for stage in new_stages if (stage / "result.json").exists()}
    assert len(best["trained"]) == 1
    assert best["trained"].keys() <= finished_stages
    images = draw_images(10, "searched")
    captions = Captioner.load(search.out).caption([image.png for image in images])
    assert sum(image.is_described_by(caption) for image, caption in zip(images, captions, strict=True)) >= 8


def test_tables_list_all_trials(search):
    assert re.search(r"^2 +stopped +0\.3 +1 ", search.resumed_command.stdout, re.MULTILINE)
    with (search.out / "trials.csv").open(encoding="utf-8-sig") as file:
        assert [row["gan.learning_rate"] for row in csv.DictReader(file)] == ["0.00015", "1e+30", "0.3"]
    assert 'aria-label="CIDEr against Distinct words' in (search.out / "report.html").read_text()
    assert "(best of 3)" in captionry("runs", search.out).stdout


def test_finished_search_needs_no_ray_and_is_not_overwritten(search):
    with socket.socket() as closed_port:  # bound but not listening, so connecting to Ray would fail the command
        closed_port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_port.getsockname()[1]}"
        captionry(*search.arguments, cwd=search.directory, env={"RAY_ADDRESS": address})
    assert "--overwrite" in captionry(*search.arguments, "--objective", "CIDEr", cwd=search.directory, status=1).stderr


@pytest.mark.faults
def test_killed_trial_releases_its_cpus(tmp_path):
    write_shapes(Location.from_uri(tmp_path / "data"), {"train": 64, "val": 8, "test": 8})
    (tmp_path / "search.yaml").write_text("space: {mle.learning_rate: [1e-3]}\nearly_stopping: null")
    arguments = ["tune", "data", "--recipe", "demo", "--search", "search.yaml", "--store", "store", "--out", "out"]
    with Command(*arguments, "--set", "gan.epochs=0", "--set", "workers=2", cwd=tmp_path) as command:
        command.wait_until(lambda: command.named("RayTrainWorker"))
        command.named("Trainable")[0].kill()
        command.finish()
    trials = json.loads((tmp_path / "out" / "search.json").read_text())["trials"]
    assert [trial["state"] for trial in trials] == ["failed", "finished"]


@pytest.mark.slow
def test_promoted_trial_matches_uninterrupted_run(tmp_path):
    write_shapes(Location.from_uri(tmp_path / "data"), {"train": 256, "val": 16, "test": 8})
    (tmp_path / "search.yaml").write_text("space: {mle.learning_rate: [3e-3, 1e-7]}\nsampler: grid\nconcurrent: 1")
    common = ["data", "--recipe", "demo", "--set", "gan.epochs=0", "--set", "workers=2"]
    search_options = ["--search", "search.yaml", "--set", "mle.learning_rate=1e-8", "--store", "store", "--out", "out"]
    log = captionry("tune", *common, *search_options, cwd=tmp_path).stderr
    assert re.findall(r"Trial (\d) (?:starts|resumes)", log) == ["0", "1", "2", "1"]
    curve = json.loads((tmp_path / "out" / "search.json").read_text())["trials"][1]["curve"]
    assert len(curve) > 1
    assert [epoch for epoch, _ in curve] == list(range(1, len(curve) + 1))  # no epoch was repeated
    captionry("run", *common, "--store", "other", "--out", "uninterrupted", cwd=tmp_path)
    weights_file = next((tmp_path / "out" / "model").glob("*.safetensors"))
    expected_weights_file = next((tmp_path / "uninterrupted" / "model").glob("*.safetensors"))
    assert weights_file.read_bytes() == expected_weights_file.read_bytes()
