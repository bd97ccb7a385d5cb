"""`ModelSpec` describes a model without loading it, and loads only the model that it describes."""

import pickle
import shutil
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from captionry import CaptionryError, starter
from captionry.bundle import Bundle
from captionry.inference.ensemble import Ensemble
from captionry.inference.model_spec import ModelSpec
from captionry.models.confidence import ConfidenceModel
from captionry.storage.paths import Location
from captionry.storage.pruning import prune_store


@pytest.fixture
def model(toy_models, tmp_path):
    return shutil.copytree(toy_models.first / "model", tmp_path / "model")


def add_confidence(model, bias):
    bundle = Bundle.load(model)
    confidence = ConfidenceModel(len(bundle.vocabulary), bundle.shape.pooled)
    confidence.weight.normal_(generator=torch.Generator().manual_seed(0))
    confidence.bias.fill_(bias)
    replace(bundle, confidence=confidence).save(Location.from_uri(model))
    return confidence


def test_spec_matches_ensemble_without_deserializing_weights(toy_models, monkeypatch):
    models = [toy_models.first, toy_models.second]
    ensemble = Ensemble.load(models)
    monkeypatch.setattr(safetensors.torch, "load", lambda content: pytest.fail("Weights were deserialized."))
    spec = ModelSpec.read(models)
    assert spec == ModelSpec.from_metadata(models, ensemble.bundles)
    assert spec.version == ensemble.version
    assert list(spec.encoders) == ensemble.encoders
    overrides = {"beam_size": 2, "max_length": 50}
    assert spec.resolve_options(overrides) == ensemble.resolve_options(overrides)
    with pytest.raises(CaptionryError, match="text-guided"):
        spec.resolve_options({"rerank": True})


def test_load_rejects_changed_weights(toy_models, model):
    spec = ModelSpec.read(model)
    shutil.copy(toy_models.second / "model" / "weights.safetensors", model)
    with pytest.raises(CaptionryError, match="changed after the command started: expected checksum"):
        spec.load()


def test_load_rejects_changed_confidence(model):
    confidence = add_confidence(model, bias=0)
    spec = ModelSpec.read(model)
    assert spec.read_confidence_coefficients() == confidence.weight.tolist()
    add_confidence(model, bias=1)
    with pytest.raises(CaptionryError, match="expected confidence checksum"):
        spec.load()


def test_relative_paths_load_from_another_working_directory(toy_models, model, tmp_path, monkeypatch):
    encoder_directory = shutil.copytree(toy_models.first.parent / "encoder", tmp_path / "encoder")
    monkeypatch.chdir(tmp_path)
    spec = ModelSpec.read("model", "encoder")
    monkeypatch.chdir(encoder_directory)
    assert [encoder.name for encoder in spec.load().encoders] == [str(encoder_directory.resolve())]


def test_staged_spec_loads_without_source_and_survives_pruning(model, tmp_path):
    add_confidence(model, bias=1)
    store = tmp_path / "store"
    spec = ModelSpec.read(model)
    with spec.stage_in_store(Location.from_uri(store)) as staged_spec:
        shutil.rmtree(model)
        assert prune_store(store, days=0) == []
        ensemble = pickle.loads(pickle.dumps(staged_spec)).load()
    assert ensemble.version == spec.version
    assert ensemble.confidence.bias == 1
    assert list((store / "scratch").iterdir()) == []


def test_staged_files_are_deleted_after_an_error(model, tmp_path):
    with pytest.raises(KeyboardInterrupt), ModelSpec.read(model).stage_in_store(Location.from_uri(tmp_path)):
        raise KeyboardInterrupt
    assert list((tmp_path / "scratch").iterdir()) == []


def test_starter_is_resolved_by_name_and_not_staged(tmp_path):
    with ModelSpec.read(starter.NAME).stage_in_store(Location.from_uri(tmp_path)) as spec:
        assert [bundle.path for bundle in spec.bundles] == [starter.NAME]
        assert not (tmp_path / "scratch").exists()
        assert spec.load().version == spec.version
