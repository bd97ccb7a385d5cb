"""Workers on a node that declares a GPU which PyTorch cannot use."""

import json

import pytest
import torch

from captionry.utils.errors import CaptionryError
from captionry.utils.events import LogEvent, ignore_event
from captionry_jobs.caption import caption_files
from captionry_jobs.runtime.cluster import Cluster
from captionry_jobs.runtime.resources import Placement
from captionry_jobs.runtime.train import train
from captionry_jobs.serve import deploy, stop
from support.factories import build_toy_plan

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without a usable GPU")
UNUSABLE_GPU_ERROR = r"reserved a GPU that PyTorch cannot use\. NVIDIA driver: .*CUDA version"


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"CPU": 2, "GPU": 2}))
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        with Cluster("local").connect():
            yield Cluster("local")


def count_logs(events, prefix):
    return sum(event.text.startswith(prefix) for event in events if isinstance(event, LogEvent))


@pytest.mark.parametrize("worker_count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_training_fails_without_retry(cluster, tmp_path, worker_count):
    placements = []

    def plan_workers():
        placements.append(Placement(worker_count, 1, 1))
        return placements[-1]

    with pytest.raises(CaptionryError, match=UNUSABLE_GPU_ERROR):
        train(build_toy_plan(tmp_path), plan_workers, ignore_event)
    assert len(placements) == 1


def test_shard_actor_fails_without_retry(cluster, toy_models, tmp_path):
    image_file = tmp_path / "photo.jpg"
    image_file.write_bytes(toy_models.photos[0])
    events = []
    with pytest.raises(CaptionryError, match=UNUSABLE_GPU_ERROR):
        caption_files(
            image_file, toy_models.first, print, store=tmp_path / "store", cluster=cluster, progress=events.append
        )
    assert count_logs(events, "Loading") == 1


@pytest.mark.slow
def test_deployment_fails(cluster, toy_models):
    with pytest.raises(CaptionryError, match=UNUSABLE_GPU_ERROR):
        deploy(toy_models.first, port=0, cluster=cluster)
    stop(cluster)
