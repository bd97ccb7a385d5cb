"""Exact resume, divergence detection and validation intervals."""

import itertools
import logging

import pytest
import torch

from captionry import CaptionryError
from captionry.models import Generator
from captionry.pipeline.plan import get_best_metrics
from captionry.report.page import render_page
from captionry.training.distributed import DistributedContext
from captionry.training.stage import Stage
from support.factories import CPU, build_toy_plan, build_toy_report, train_plan


class SimulatedCrashError(Exception):
    pass


@pytest.mark.parametrize(
    "overrides",
    [
        {"precision": "float32"},
        {"precision": "auto"},
        {"mle.optimizer": "rmsprop", "mle.scheduled_sampling": 0.5, "discriminator.kind": "cnn", "precision": "auto"},
        {"mle.optimizer": "nadam", "generator.kind": "text-guided", "attributes.epochs": 2},
    ],
    ids=str,
)
def test_resume_matches_uninterrupted_run(tmp_path, monkeypatch, caplog, overrides):
    caplog.set_level(logging.INFO, "captionry")
    uninterrupted = train_plan(tmp_path / "uninterrupted", overrides)
    save_checkpoint = Stage.save_checkpoint
    save_counter = itertools.count(1)

    def save_then_crash(stage, state):
        save_checkpoint(stage, state)
        if next(save_counter) % 2 == 0:  # within epochs, at their boundaries, and after a phase's last step
            raise SimulatedCrashError

    monkeypatch.setattr(Stage, "save_checkpoint", save_then_crash)
    for _ in range(5 * len(uninterrupted.phases)):
        with pytest.raises(SimulatedCrashError):
            train_plan(tmp_path / "interrupted", overrides | {"checkpoint_seconds": 1e-9})
    resumed = train_plan(tmp_path / "interrupted", overrides)
    assert "Resuming GAN/SCST at step 4 of 10" in caplog.messages
    for phase, stage in uninterrupted.phases.items():
        torch.testing.assert_close(resumed.phases[phase].load_weights(), stage.load_weights(), rtol=0, atol=0)
        assert resumed.phases[phase].read_result()["history"] == stage.read_result()["history"]


def test_checkpoint_has_format_version_1_keys(tmp_path, monkeypatch):
    checkpoints = []
    monkeypatch.setattr(Stage, "save_checkpoint", lambda stage, state: checkpoints.append(state))
    train_plan(tmp_path, {"mle.epochs": 1, "gan.epochs": 0})
    assert checkpoints[0].keys() == {"position", "trained"}
    assert checkpoints[0]["position"].keys() == {
        "step",
        "seconds",
        "since_validation",
        "history",
        "best_epoch",
        "best_figures",
        "best_captions",
        "best_weights",
    }


def test_divergence_raises_and_writes_no_result(tmp_path):
    with pytest.raises(CaptionryError, match=r"MLE diverged.* mle\.learning_rate"):
        train_plan(tmp_path, {"mle.learning_rate": 1e30})
    assert not list(tmp_path.glob("stages/*/result.json"))


def test_nan_gradient_is_not_checkpointed(tmp_path, monkeypatch):
    gan_step_counter = itertools.count(1)
    compute_log_probs = Generator.compute_log_probs

    def inject_nan(self, *args, as_decoded=False, **kwargs):
        """Return NaN in the third step of the GAN phase, whose rewards stay finite."""
        factor = torch.nan if as_decoded and next(gan_step_counter) == 3 else 1
        return factor * compute_log_probs(self, *args, as_decoded=as_decoded, **kwargs)

    monkeypatch.setattr(Generator, "compute_log_probs", inject_nan)
    with pytest.raises(CaptionryError, match="GAN/SCST diverged: its gradient is nan at step 3"):
        train_plan(tmp_path, {"checkpoint_seconds": 1e-9})
    checkpoint = build_toy_plan(tmp_path).phases["gan"].load_checkpoint(DistributedContext(CPU))
    assert checkpoint["position"]["step"] == 2
    generator_weights, _ = checkpoint["trained"][0]
    assert all(tensor.isfinite().all() for tensor in generator_weights.values())


def test_validation_every_n_steps_selects_best_and_does_not_change_training(tmp_path):
    step_plan = train_plan(tmp_path, {"validation.every_steps": 4})
    epoch_plan = train_plan(tmp_path, {"validation.every_steps": None})
    stage = step_plan.phases["mle"]
    history = stage.read_result()["history"]
    assert [(row["step"], row["epoch"]) for row in history] == [(4, 0.8), (8, 1.6), (10, 2)]
    assert history[-1]["val"] == epoch_plan.phases["mle"].read_result()["history"][-1]["val"]
    assert get_best_metrics(stage)["CIDEr"] == max(row["val"]["CIDEr"] for row in history)
    assert stage.read_captions() == step_plan.list_predictions()[1].stage.read_result()["captions"]
    assert "<td>1.6</td>" in render_page(build_toy_report(step_plan, tmp_path)[0], {})
