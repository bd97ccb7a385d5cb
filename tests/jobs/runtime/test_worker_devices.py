"""The device of a worker follows its reservation. These tests start no Ray."""

import contextlib
import os
from types import SimpleNamespace

import pytest
import torch

from captionry.utils import devices
from captionry.utils.errors import CaptionryError
from captionry_jobs.runtime.map_shards import _ShardActor
from captionry_jobs.runtime.resources import Placement
from captionry_serve import replica

NEEDS_NO_GPU = pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without a usable GPU")


@pytest.fixture
def visible_gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)


def create_replica(toy_models):
    return replica.Replica({"first": replica.Source.from_bundles([toy_models.first], [None])}, 1)


def test_replica_without_reservation_uses_cpu(toy_models, visible_gpu):
    assert create_replica(toy_models)._captioners["first"].device == torch.device("cpu")


def test_shard_actor_without_reservation_uses_cpu(visible_gpu, monkeypatch):
    monkeypatch.setattr(devices, "_default_device", None)
    assert devices.select_device().type != "cpu"
    selected = []
    task = SimpleNamespace(start=lambda: selected.append(devices.select_device()))
    _ShardActor(task, Placement(1, torch.get_num_threads(), 0), SimpleNamespace(forward_errors=contextlib.nullcontext))
    assert selected == [torch.device("cpu")]


def test_reserved_apple_gpu_is_used(visible_gpu):
    assert devices.select_worker_device(has_reserved_gpu=True) == torch.device("mps")


@NEEDS_NO_GPU
def test_replica_error_names_driver_and_cuda_version(toy_models, tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 470.82.01\necho 470.82.01\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(replica, "ray", SimpleNamespace(is_initialized=lambda: True, get_gpu_ids=lambda: [0]))
    with pytest.raises(CaptionryError, match=f"driver: 470.82.01; .*CUDA version: {torch.version.cuda or 'none'}"):
        create_replica(toy_models)
