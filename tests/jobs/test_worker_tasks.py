"""The tasks that `caption` and `evaluate` send to workers. Here they are pickled, and then run in this process."""

import contextlib
import json
import pickle
import shutil
from collections import Counter
from dataclasses import dataclass

import pytest
import torch

from captionry import Captioner, CaptionryError
from captionry.encoders.features import Features
from captionry.inference.model_spec import ModelSpec
from captionry.storage.paths import Location
from captionry.utils.events import ignore_event
from captionry_jobs import caption, evaluate
from captionry_jobs.runtime.cluster import Cluster

MAX_TASK_BYTES = 5_000


class TensorRejectingPickler(pickle.Pickler):
    def reducer_override(self, value):
        assert not isinstance(value, torch.Tensor | torch.nn.Module)
        return NotImplemented


@pytest.fixture
def send_to_worker(tmp_path):
    """Return a function that pickles and unpickles a task, and checks that it holds no weights."""

    def send_task(task):
        task_file = tmp_path / "task.pickle"
        with task_file.open("wb") as file:
            TensorRejectingPickler(file).dump(task)
        assert task_file.stat().st_size < MAX_TASK_BYTES
        return pickle.loads(task_file.read_bytes())

    return send_task


@pytest.fixture
def connections(monkeypatch):
    """Replace `Cluster.connect`, so that Ray does not start, and record each address."""
    addresses = []

    def record_connection(cluster):
        addresses.append(cluster.address)
        return contextlib.nullcontext()

    monkeypatch.setattr(Cluster, "connect", record_connection)
    return addresses


@pytest.fixture
def photo(toy_models, tmp_path):
    file = tmp_path / "photo.jpg"
    file.write_bytes(toy_models.photos[0])
    return file


@pytest.mark.usefixtures("connections")
def test_caption_actor_loads_staged_model(toy_models, photo, tmp_path, monkeypatch, send_to_worker):
    model = shutil.copytree(toy_models.first, tmp_path / "driver-only")

    def run_actor(task, images, *arguments):
        shutil.rmtree(model)
        task = send_to_worker(task)
        task.start()
        return task(list(images), lambda count: None)

    monkeypatch.setattr(caption, "map_shards", run_actor)
    rows = []
    caption.caption_files(photo, model, rows.append, store=tmp_path / "store", cluster=Cluster("local"))
    assert rows == [{"image": str(photo), "caption": toy_models.captions["first"][0]}]
    assert not model.exists()
    assert list((tmp_path / "store" / "scratch").iterdir()) == []


def test_evaluate_worker_loads_staged_model(trained_runs, tmp_path, monkeypatch, send_to_worker, connections):
    model = shutil.copytree(trained_runs.old, tmp_path / "driver-only")
    store = shutil.copytree(trained_runs.store, tmp_path / "store")

    def run_worker(task, progress, description):
        shutil.rmtree(model)
        return send_to_worker(task)(progress)

    monkeypatch.setattr(evaluate, "call_on_worker", run_worker)
    monkeypatch.setattr(evaluate, "require_shared", lambda store: None)
    monkeypatch.setattr(evaluate, "is_connected_to_cluster", lambda: bool(connections))
    output = tmp_path / "predictions.json"
    evaluate.evaluate(trained_runs.data, model, output=output, meteor=False, store=store, cluster=Cluster("auto"))
    assert connections == ["auto"]
    assert not model.exists()
    assert json.loads(output.read_text()) == json.loads((trained_runs.old / "predictions" / "test.json").read_text())
    assert list((store / "scratch").iterdir()) == []


def test_caption_actor_rejects_changed_bundle(toy_models, tmp_path, send_to_worker):
    model = shutil.copytree(toy_models.first / "model", tmp_path / "model")
    spec = ModelSpec.read(model)
    task = send_to_worker(caption.CaptionShard(spec, spec.resolve_options({})))
    shutil.copy(toy_models.second / "model" / "weights.safetensors", model)
    with pytest.raises(CaptionryError, match="changed after the command started"):
        task.start()


def test_single_photo_reads_weights_once(toy_models, photo, monkeypatch):
    open_counts = Counter()
    open_file = Location.open

    def count_open(file):
        open_counts[file.name] += 1
        return open_file(file)

    monkeypatch.setattr(Location, "open", count_open)
    caption.caption_files(photo, toy_models.first, [].append)
    assert open_counts["weights.safetensors"] == 1


@dataclass
class OnDemandSource:
    """An `InputSource` that encodes images when they are read, and uses no feature store."""

    captioner: Captioner
    images: list[bytes]

    def __len__(self):
        return len(self.images)

    def read(self, indices) -> Features:
        return self.captioner.encode([self.captioner.load_pixels(self.images[index]) for index in indices])


def test_decoding_accepts_another_input_source(toy_models):
    spec = ModelSpec.read(toy_models.first)
    source = OnDemandSource(Captioner.load(toy_models.first), toy_models.photos)
    task = evaluate.DecodeTask(spec, spec.resolve_options({}), [source])
    assert task(ignore_event) == toy_models.captions["first"]
