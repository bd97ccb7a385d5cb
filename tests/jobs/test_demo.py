"""The results of `captionry demo`, which the `demo` fixture runs once."""

import json
import re

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.listeners import assert_loopback_only


def test_demo_captions_unseen_images_over_http(demo):
    assert int(re.search(r"(\d+) of 20 captions name the right", demo.command.stdout)[1]) >= 18


def test_run_writes_a_bundle_a_report_and_tensorboard_logs(demo):
    files = {file.name for file in (demo.run / "model").iterdir()}
    weights_files = {"weights.safetensors", "confidence.safetensors"}
    assert files == {"bundle.json", "recipe.yaml", "vocabulary.json", "training-images.bin", *weights_files}
    report = json.loads((demo.run / "report.json").read_text())
    assert list(report["phases"]) == ["mle", "discriminator", "gan"]
    assert report["scores"]["val"] == report["validation"][report["selected"]["phase"]]["beam"]
    assert f"{100 * report['scores']['test']['CIDEr']:.1f}" in (demo.run / "report.html").read_text()
    for phase, result in report["phases"].items():
        logs = EventAccumulator(str(demo.run / "tensorboard" / phase)).Reload()
        metric = next(iter(result["history"][0]["val"]))
        assert [point.step for point in logs.Scalars(f"val/{metric}")] == [row["step"] for row in result["history"]]


def test_progress_goes_to_stderr_and_ray_logs_go_to_a_file(demo):
    assert re.search(r"Extracting features: 100% 600/600 \[.* left, +[\d.]+ images/s", demo.command.stderr)
    # The positive assertion proves that the pattern still matches Ray's log format.
    ray_log_pattern = re.compile(r"INFO|WARNING|pid=")
    assert ray_log_pattern.search((demo.run.parent / "ray.log").read_text())
    assert not ray_log_pattern.search(demo.command.stdout + demo.command.stderr)


def test_private_ray_uses_only_loopback_and_leaves_home_unchanged(demo):
    assert demo.requests == []
    assert any("raylet" in program for program in demo.programs)
    # The dashboard would query the cloud metadata service.
    assert not any("dashboard/dashboard.py" in program for program in demo.programs)
    assert any("gcs_server" in program for _, program in demo.listeners)
    assert_loopback_only(demo.listeners)
    assert [file for file in demo.home.rglob("*") if file.is_file()] == []
