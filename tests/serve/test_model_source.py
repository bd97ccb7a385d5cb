"""Validation on the driver, and loading in a replica. These tests start no Ray."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch

from captionry import CaptionryError
from captionry.encoders.encoder import Encoder
from captionry.encoders.spec import EncoderSpec
from captionry.inference.ensemble import Ensemble
from captionry_jobs.serve import _parse_settings, _validate_models
from captionry_serve.model_source import Source
from captionry_serve.replica import Replica

STORED = Path(__file__).parents[1] / "stored" / "v1"
STORED_BUNDLES = sorted(manifest.parent for manifest in STORED.rglob("bundle.json"))


@pytest.mark.parametrize("bundle", STORED_BUNDLES, ids=lambda bundle: str(bundle.relative_to(STORED)))
def test_version_is_computed_without_loading_weights(bundle, monkeypatch):
    expected = Ensemble.load(bundle).version
    monkeypatch.setattr(safetensors.torch, "load", lambda _: pytest.fail("The driver loaded weights."))
    assert Source.from_bundles([bundle], [None]).version == expected


def test_ensemble_version_matches_loaded_ensemble(toy_models):
    bundles = [toy_models.first, toy_models.second]
    assert Source.from_bundles(bundles, [None, None]).version == Ensemble.load(bundles).version


@pytest.mark.parametrize(
    ("file_name", "corrupt", "message"),
    [
        ("weights.safetensors", lambda _: b"", "no complete safetensors header"),
        ("weights.safetensors", lambda data: data[:-1], r"expected \d+ bytes"),
        ("weights.safetensors", lambda data: data[:8] + bytes(8) + data[16:], "damaged"),
        ("weights.safetensors", lambda data: data.replace(b".weight", b".unused", 1), "missing or unexpected tensor"),
        ("vocabulary.json", lambda data: json.dumps(json.loads(data)[1:]).encode(), "expected .* with shape"),
    ],
    ids=["empty", "truncated", "invalid-header", "renamed-tensor", "vocabulary-mismatch"],
)
def test_damaged_bundle_is_rejected_on_driver(toy_models, tmp_path, file_name, corrupt, message):
    file = shutil.copytree(toy_models.first / "model", tmp_path / "model") / file_name
    file.write_bytes(corrupt(file.read_bytes()))
    with pytest.raises(CaptionryError, match=message):
        Source.from_bundles([tmp_path], [None])


def test_ensemble_with_incompatible_vocabularies_is_rejected_on_driver(toy_models):
    with pytest.raises(CaptionryError, match="one vocabulary"):
        Source.from_bundles([toy_models.first, STORED / "training" / "subwords"], [None, None])


def test_models_with_incompatible_vocabularies_are_served_separately(toy_models, monkeypatch):
    monkeypatch.setattr(EncoderSpec, "fetch_directory", lambda _: None)  # the stored sample has no encoder
    models = {"words": toy_models.first, "subwords": STORED / "training" / "subwords"}
    _validate_models(_parse_settings(models, {}))
    with pytest.raises(CaptionryError, match="one vocabulary"):
        _validate_models(_parse_settings({"ensemble": list(models.values())}, {}))


def test_models_in_replica_share_encoder(toy_models):
    sources = {run.name: Source.from_bundles([run], [None]) for run in (toy_models.first, toy_models.second)}
    first, second = (captioner._encoders[0] for captioner in Replica(sources, 1)._captioners.values())
    assert isinstance(first, Encoder)
    assert first is second


def test_bundle_changed_after_deployment_is_rejected(toy_models):
    source = Source.from_bundles([toy_models.first], [None])
    with pytest.raises(CaptionryError, match="changed since it was deployed"):
        source._replace(bundles=[toy_models.second]).load_model()
