"""Encoders on OpenVINO, compared with the same encoders on PyTorch."""

import logging
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants
from torch.nn.functional import cosine_similarity

from captionry.config.sections import EncoderSettings
from captionry.encoders import openvino_runtime
from captionry.encoders.backbones import TimmBackbone
from captionry.encoders.encoder import Encoder
from captionry.encoders.spec import resolve_encoder
from support.factories import CPU, build_noise_image

pytestmark = pytest.mark.skipif(not openvino_runtime.is_available(), reason="needs OpenVINO")

DINOV2 = "facebook/dinov2-small"
RESNET = "resnet18.a1_in1k"


def encode_images(name, precision="float32", expects_openvino=True):
    """Return the features of three images, and check which runtime computed them."""
    spec = resolve_encoder(EncoderSettings(name=name, precision=precision))
    encoder = Encoder(spec, CPU)
    assert isinstance(encoder._backbone, openvino_runtime.ExportedBackbone) == expects_openvino
    pixels = [spec.preprocessing.load_pixels(build_noise_image(seed=seed)) for seed in range(3)]
    return encoder.encode(pixels).to_flat().float()


@pytest.fixture
def export_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"


@pytest.mark.parametrize("name", [DINOV2, RESNET])
def test_export_matches_pytorch(name, monkeypatch):
    features = encode_images(name)
    monkeypatch.setattr(openvino_runtime, "is_available", lambda: False)
    torch.testing.assert_close(features, encode_images(name, expects_openvino=False), atol=5e-3, rtol=2e-3)


def test_int8_approximates_float32_and_has_separate_cache_key():
    int8_features = encode_images(DINOV2, "int8")
    assert cosine_similarity(int8_features, encode_images(DINOV2)).min() > 0.98
    assert not torch.equal(int8_features, encode_images(DINOV2, "auto"))
    keys = {resolve_encoder(EncoderSettings(name=DINOV2, precision=precision)).key for precision in ("int8", "auto")}
    assert len(keys) == 2


def test_cached_export_imports_no_model_library_or_telemetry():
    encode_images(RESNET)
    script = """
import sys, torch
from captionry.encoders.encoder import Encoder, EncoderSpec
Encoder(EncoderSpec.model_validate_json(sys.argv[1]), torch.device("cpu"))
print(*(name for name in ("openvino", "openvino_telemetry", "timm", "transformers") if sys.modules.get(name)))
"""
    spec = resolve_encoder(EncoderSettings(name=RESNET)).model_dump_json()
    assert subprocess.check_output([sys.executable, "-c", script, spec], text=True).split() == ["openvino"]


def test_export_is_cached_and_repeated_if_damaged(export_directory, caplog):
    caplog.set_level(logging.INFO, "captionry")
    expected = encode_images(RESNET)
    assert "Exporting" in caplog.text
    (weights_file,) = export_directory.glob("*/*/model.bin")
    initial_stat = weights_file.stat()
    encode_images(RESNET)
    assert weights_file.stat().st_mtime_ns == initial_stat.st_mtime_ns

    weights_file.write_bytes(weights_file.read_bytes()[:100_000])
    caplog.clear()
    assert torch.equal(encode_images(RESNET), expected)
    assert "Exporting" in caplog.text
    assert weights_file.stat().st_size == initial_stat.st_size


def test_unwritable_cache_still_uses_openvino(export_directory):
    expected = encode_images(RESNET)
    shutil.rmtree(export_directory)
    export_directory.touch()
    assert torch.equal(encode_images(RESNET), expected)


def test_incorrect_trace_falls_back_to_pytorch(export_directory, monkeypatch, caplog):
    original_forward = TimmBackbone.forward

    def shift_pixels_during_export(backbone, pixels):
        return original_forward(backbone, pixels + int(torch.compiler.is_exporting()))

    monkeypatch.setattr(TimmBackbone, "forward", shift_pixels_during_export)
    caplog.set_level(logging.INFO, "captionry")
    features = encode_images(RESNET, expects_openvino=False)
    assert "runs on PyTorch" in caplog.text
    assert "relative error" in caplog.text
    assert not list(export_directory.glob("*/*/model.xml"))
    monkeypatch.setattr(openvino_runtime, "is_available", lambda: False)
    assert torch.equal(features, encode_images(RESNET, expects_openvino=False))
