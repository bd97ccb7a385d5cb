"""Where the retrieval text tower runs. These tests start no Ray."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from captionry.utils.events import ignore_event
from captionry_jobs.runtime import retrieval
from captionry_jobs.runtime.cluster import Cluster
from support.factories import build_toy_plan


@pytest.mark.parametrize(
    ("address", "expected_calls"),
    [("local", ["call_on_worker", "encode"]), ("auto", ["connect", "call_on_worker", "encode", "disconnect"])],
)
def test_text_tower_runs_through_worker_call_while_connected(tmp_path, monkeypatch, address, expected_calls):
    calls = []
    features = build_toy_plan(tmp_path).splits["val"].features

    @contextlib.contextmanager
    def connect(cluster):
        calls.append("connect")
        yield
        calls.append("disconnect")

    def call_on_worker(function, progress, description):
        calls.append("call_on_worker")
        return function(progress)

    def encode(captions, device, progress):
        calls.append("encode")
        return torch.nn.functional.normalize(features.read(range(len(captions))).pooled.float())

    monkeypatch.setattr(Cluster, "connect", connect)
    monkeypatch.setattr(retrieval, "call_on_worker", call_on_worker)
    scorer = retrieval._ClusterRetrieval(SimpleNamespace(encode=encode), features, ignore_event, Cluster(address))
    assert scorer(["first", "second"], [0, 1])["own_image_1"] == 1
    assert calls == expected_calls
