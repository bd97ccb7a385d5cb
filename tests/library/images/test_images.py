"""Decoding image formats, modes and orientations, and rejecting invalid images."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from captionry import ImageError, images
from captionry.images import open_image
from support.factories import SPEC, build_noise_image, encode_image


def decode_pixels(source):
    return np.asarray(open_image(source, 1000)).astype(int)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"])
def test_supported_format_is_decoded(image_format):
    assert (
        np.abs(
            decode_pixels(encode_image(build_noise_image(), image_format)) - decode_pixels(build_noise_image())
        ).mean()
        < 12
    )


@pytest.mark.parametrize(
    ("image", "image_format", "expected_color"),
    [
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG", [255, 255, 255]),
        (Image.fromarray(np.full((8, 8), 0x4000, np.uint16)), "PNG", [64, 64, 64]),
        (Image.fromarray(np.full((8, 8), 0x4000, np.int32)), "TIFF", [64, 64, 64]),
        (Image.fromarray(np.full((8, 8), 0.25, np.float32)), "TIFF", [64, 64, 64]),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", [255, 0, 0]),
        (Image.new("L", (8, 8), 90), "PNG", [90, 90, 90]),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "TIFF", [255, 0, 0]),
    ],
)
def test_mode_is_converted_to_rgb(image, image_format, expected_color):
    assert decode_pixels(encode_image(image, image_format))[0, 0].tolist() == expected_color


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<html>", "not an image"),
        *(
            (encode_image(build_noise_image(), image_format)[:-200], "damaged or truncated")
            for image_format in ("JPEG", "HEIF")
        ),
    ],
    ids=["empty", "HTML", "JPEG", "HEIF"],
)
def test_invalid_data_raises_image_error(data, reason):
    with pytest.raises(ImageError, match=reason):
        open_image(data, 32)


def test_pixel_and_byte_limits_are_enforced(tmp_path):
    with pytest.raises(ImageError, match="more pixels"):
        open_image(encode_image(Image.new("1", (12_500, 12_500)), "PNG"), 32)
    with (tmp_path / "huge.jpg").open("wb") as file:
        file.truncate(images.MAX_BYTES + 1)
    with pytest.raises(ImageError, match="larger than"):
        open_image(tmp_path / "huge.jpg", 32)


@pytest.mark.parametrize("size", [(1, 1), (1, 30_000), (30_000, 1), (333, 501)])
def test_any_image_size_is_resized_to_encoder_input(size):
    preprocessing = SPEC.preprocessing.model_copy(update={"resize": (36, 36), "keep_aspect": True})
    assert preprocessing.load_pixels(Image.new("RGB", size, "red")).tolist() == [[[255, 0, 0]] * 32] * 32


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_each_orientation_is_applied_once(image_format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    tagged_image = build_noise_image()
    tagged_image.getexif()[ExifTags.Base.Orientation] = orientation
    stored = encode_image(build_noise_image(), image_format, exif=exif.tobytes())
    assert np.abs(decode_pixels(stored) - np.asarray(ImageOps.exif_transpose(tagged_image))).mean() < 12


def test_malformed_exif_is_ignored():
    data = encode_image(build_noise_image(), "PNG", exif=b"Exif\0\0nonsense")
    assert (decode_pixels(data) == decode_pixels(build_noise_image())).all()


def test_transparent_palette_entry_becomes_white():
    image = Image.new("P", (2, 1))
    image.putpalette([0, 0, 0, 255, 0, 0])
    image.putdata([0, 1])
    assert decode_pixels(encode_image(image, "GIF", transparency=0)).tolist() == [[[255, 255, 255], [255, 0, 0]]]
