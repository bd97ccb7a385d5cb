"""Pretrained encoders, compared with timm and transformers."""

import shutil

import pytest
import timm
import torch
import transformers
from torch.nn.functional import cosine_similarity

from captionry import CaptionryError
from captionry.config.sections import EncoderSettings
from captionry.encoders.encoder import Encoder
from captionry.encoders.spec import resolve_encoder
from support.factories import CPU, build_noise_image

SIGLIP = "google/siglip-base-patch16-224"
DINOV2 = "facebook/dinov2-small"
RESNET = "resnet18.a1_in1k"
IMAGES = [build_noise_image(500 - 40 * seed, 375, seed) for seed in range(5)]


def load_encoder(name, **settings):
    return Encoder(resolve_encoder(EncoderSettings(name=str(name), **settings)), CPU)


def encode_images(encoder, images):
    return encoder.encode([encoder.spec.preprocessing.load_pixels(image) for image in images])


@torch.no_grad()
def compute_reference_embedding(name, image):
    if name == RESNET:
        model = timm.create_model(name, pretrained=True, num_classes=0).eval()
        return model(timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None])
    model = (transformers.SiglipVisionModel if name == SIGLIP else transformers.AutoModel).from_pretrained(name)
    return model(**transformers.AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt")).pooler_output


@pytest.mark.parametrize(("name", "width"), [(SIGLIP, 768), (DINOV2, 384), (RESNET, 512)])
def test_features_match_reference_library(name, width):
    features = encode_images(load_encoder(name, precision="float32"), IMAGES[:1])
    assert features.shape == (width, 16, width)
    assert cosine_similarity(features.pooled.float(), compute_reference_embedding(name, IMAGES[0])) > 0.999


@pytest.mark.parametrize(
    ("name", "precision"), [(SIGLIP, "auto"), (DINOV2, "auto"), (DINOV2, "int8"), (RESNET, "auto")]
)
def test_features_are_independent_of_batch(name, precision):
    encoder = load_encoder(name, precision=precision)
    expected = torch.cat([encode_images(encoder, [image]).to_flat() for image in IMAGES])
    # In bfloat16 one rounding difference changes the second digit, so this tolerance allows no such difference.
    torch.testing.assert_close(encode_images(encoder, IMAGES).to_flat(), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "pooled", "width"),
    [
        ("deit_tiny_distilled_patch16_224", 192, 192),  # tokens, two of them not patches
        ("swin_tiny_patch4_window7_224", 768, 768),  # channels last
        ("mobilenetv3_small_050", 1024, 288),  # a pooled vector wider than the map
        ("crossvit_tiny_240", 288, 192),  # several branches
    ],
)
def test_timm_output_layouts_give_expected_shape(tmp_path, architecture, pooled, width):
    timm.models._hub.save_for_hf(timm.create_model(architecture), tmp_path, safe_serialization=True)
    assert encode_images(load_encoder(tmp_path, grid=3), IMAGES[:2]).shape == (pooled, 9, width)


def test_local_copy_has_same_key_and_is_rejected_once_modified(tmp_path):
    hub_spec = resolve_encoder(EncoderSettings(name=RESNET))
    directory = shutil.copytree(hub_spec.fetch_directory(), tmp_path / "copy")
    assert resolve_encoder(EncoderSettings(name=str(directory))).key == hub_spec.key
    assert resolve_encoder(EncoderSettings(name=RESNET, grid=2)).key != hub_spec.key
    assert hub_spec.with_directory(directory).fetch_directory() == directory
    with (directory / "model.safetensors").open("ab") as file:
        file.write(b" ")
    with pytest.raises(CaptionryError, match="does not hold the encoder"):
        hub_spec.with_directory(directory).fetch_directory()


@pytest.mark.parametrize(
    ("name", "message"),
    [("resnet18.a1_in1kk", "Did you mean 'resnet18.a1_in1k'"), ("./no/such/directory", "no encoder directory")],
)
def test_invalid_name_is_rejected(name, message):
    with pytest.raises(CaptionryError, match=message):
        load_encoder(name)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"resize": 100}, r"encoder\.resize must be at least 224.*; got 100"),
        ({"resize": 224, "views": 2}, r"encoder\.views=2 requires encoder\.resize > 224.*; got 224"),
    ],
)
def test_invalid_resize_is_rejected(settings, message):
    with pytest.raises(CaptionryError, match=message):
        resolve_encoder(EncoderSettings(name=RESNET, **settings))
