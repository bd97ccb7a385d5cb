"""Training and single tasks on a private Ray."""

import json
import logging
import os

import pytest
import ray
import ray.train
import torch

from captionry.pipeline.runner import StageRunner
from captionry.training.callbacks import ForwardingCallback, MetricsEvent
from captionry.training.distributed import DistributedContext
from captionry.utils.errors import CaptionryError, DivergedError
from captionry.utils.events import ProgressEvent, ignore_event
from captionry_jobs.runtime import remote
from captionry_jobs.runtime.cluster import Cluster
from captionry_jobs.runtime.resources import Placement
from captionry_jobs.runtime.train import train
from support.factories import CPU, NO_DROPOUT, build_toy_plan


@pytest.fixture(scope="module", autouse=True)
def private_ray():
    with Cluster("local").connect():
        yield


def create_report_recorder(file):
    """The class is local so that it is pickled by value: Ray Train's controller cannot import this module."""

    class ReportRecorder(ray.train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            with file.open("a") as stream:
                print(json.dumps(metrics), file=stream)

    return ReportRecorder()


def test_two_workers_match_one_worker_and_report_metrics_to_ray(tmp_path):
    if ray.cluster_resources()["CPU"] < 2:
        pytest.skip("needs two CPUs")
    # Batches of 9 and 8 images, with captions of unequal count and length, give the workers unequal slices.
    overrides = NO_DROPOUT | {f"{phase}.batch_size": 9 for phase in ("mle", "discriminator", "gan")}
    expected_plan = build_toy_plan(tmp_path / "one", overrides)
    plan = build_toy_plan(tmp_path / "two", overrides)
    reports_file = tmp_path / "reports.jsonl"
    events = []

    StageRunner(expected_plan, DistributedContext(CPU)).run()
    result = train(
        plan,
        lambda: Placement(2, 1, 0),
        ignore_event,
        ForwardingCallback(events.append),
        ray_callbacks=[create_report_recorder(reports_file)],
    )

    for phase, expected_stage in expected_plan.phases.items():
        stage = plan.phases[phase]
        torch.testing.assert_close(stage.load_weights(), expected_stage.load_weights(), atol=1e-4, rtol=0)
        history = stage.read_result()["history"]
        for row, expected_row in zip(history, expected_stage.read_result()["history"], strict=True):
            assert row["train"] | row["val"] == pytest.approx(expected_row["train"] | expected_row["val"], rel=1e-4)
        assert result.metrics[f"{phase}/epoch"] == history[-1]["epoch"]
        assert result.metrics[f"{phase}/step"] == history[-1]["step"]
        assert {name: result.metrics[f"{phase}/val/{name}"] for name in history[-1]["val"]} == history[-1]["val"]
    predictions = [prediction.stage.read_result() for prediction in plan.list_predictions()]
    assert predictions == [prediction.stage.read_result() for prediction in expected_plan.list_predictions()]
    gan_embedding = expected_plan.phases["gan"].load_weights()["embedding"]
    assert not torch.allclose(gan_embedding, expected_plan.phases["mle"].load_weights()["embedding"], atol=1e-3)

    mle_metrics = [event.values for event in events if isinstance(event, MetricsEvent) and event.phase == "mle"]
    assert result.metrics["mle/train/loss"] == mle_metrics[-1]["train/loss"]
    reports = [json.loads(line) for line in reports_file.read_text().splitlines()]
    assert {len(metrics_by_rank) for metrics_by_rank in reports} == {2}
    assert reports[-1][0] == result.metrics


def test_worker_error_is_raised_unwrapped_without_retry(tmp_path):
    placements = []

    def plan_workers():
        placements.append(Placement(1, 1, 0))
        return placements[-1]

    with pytest.raises(DivergedError, match=r"^MLE diverged"):
        train(build_toy_plan(tmp_path, {"mle.learning_rate": 1e30}), plan_workers, ignore_event)
    assert len(placements) == 1


def test_call_on_worker_runs_in_process_on_private_ray():
    assert remote.call_on_worker(lambda progress: os.getpid(), ignore_event, "testing") == os.getpid()


def test_call_on_worker_forwards_result_progress_and_logs(monkeypatch, caplog):
    monkeypatch.setattr(remote, "is_private", lambda: False)
    events = []

    def get_process_id(progress):
        logging.getLogger("captionry").warning("100% of a message")
        progress(ProgressEvent("Task", 1, 1))
        return os.getpid()

    assert remote.call_on_worker(get_process_id, events.append, "testing") != os.getpid()
    assert events == [ProgressEvent("Task", 1, 1)]
    assert ("captionry_jobs.runtime.events", logging.WARNING, "100% of a message") in caplog.record_tuples


@pytest.mark.faults
def test_call_on_worker_retries_lost_worker_but_not_user_error(monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "is_private", lambda: False)

    def exit_then_raise(progress):
        (tmp_path / str(os.getpid())).touch()
        if len(list(tmp_path.iterdir())) == 1:
            os._exit(1)
        raise CaptionryError("Invalid input.")

    with pytest.raises(CaptionryError, match=r"^Invalid input\.$"):
        remote.call_on_worker(exit_then_raise, ignore_event, "testing")
    assert len(list(tmp_path.iterdir())) == 2
