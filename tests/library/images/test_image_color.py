"""Embedded color profiles, and photo formats beyond the common ones."""

import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from captionry import ImageError
from captionry.images import open_image
from captionry.images.file_names import find_companion_images
from captionry.inference.batch.inputs import list_images
from support.factories import SPEC, build_noise_image, encode_image

SRGB_COLOR = (210, 30, 30)
# The same color in other spaces, computed from their published matrices and transfer curves.
ADOBE_COLOR = (180, 36, 36)
P3_COLOR = (193, 53, 43)
BT2020_COLOR = (172, 66, 41)


def build_profile(color_space, gamma, colorants=()):
    """Return a minimal ICC version 2 display profile."""

    def encode_xyz(values):
        return b"XYZ " + bytes(4) + struct.pack(">3i", *(round(value * 65536) for value in values))

    white = encode_xyz((0.9642, 1, 0.8249))
    curve = b"curv" + struct.pack(">4xIH2x", 1, round(gamma * 256))
    tags = {b"wtpt": white} if colorants else {b"wtpt": white, b"kTRC": curve}
    for channel, colorant in zip((b"r", b"g", b"b"), colorants, strict=False):
        tags |= {channel + b"XYZ": encode_xyz(colorant), channel + b"TRC": curve}
    table = struct.pack(">I", len(tags))
    offset = 132 + 12 * len(tags)
    for name, content in tags.items():
        table += name + struct.pack(">II", offset, len(content))
        offset += len(content)
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x12s48x", offset, 0x02100000, b"mntr", color_space, b"XYZ ", b"acsp", white[8:]
    )
    return header + table + b"".join(tags.values())


ADOBE_COLORANTS = ((0.60974, 0.31111, 0.01947), (0.20528, 0.62567, 0.06087), (0.14919, 0.06322, 0.74457))
ADOBE_PROFILE = build_profile(b"RGB ", 2.2, ADOBE_COLORANTS)
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def assert_color(data, expected):
    assert open_image(data, 32).getpixel((5, 5)) == pytest.approx(expected, abs=4)
    assert SPEC.preprocessing.load_pixels(data)[5, 5].tolist() == pytest.approx(expected, abs=4)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_icc_profile_is_converted_to_srgb(image_format):
    image = Image.new("RGB", (96, 64), ADOBE_COLOR)
    assert_color(encode_image(image, image_format, icc_profile=ADOBE_PROFILE), SRGB_COLOR)


def test_gray_profile_is_converted_to_srgb():
    assert_color(
        encode_image(Image.new("L", (64, 64), 128), "PNG", icc_profile=build_profile(b"GRAY", 1)), (188, 188, 188)
    )


def test_transparent_pixels_stay_white_with_profile():
    assert_color(encode_image(Image.new("RGBA", (64, 64)), "PNG", icc_profile=ADOBE_PROFILE), (255, 255, 255))


@pytest.mark.parametrize("image_format", ["AVIF", "HEIF"])
@pytest.mark.parametrize(("color_primaries", "color"), [(1, SRGB_COLOR), (12, P3_COLOR), (9, BT2020_COLOR)])
def test_nclx_primaries_are_converted_to_srgb(image_format, color_primaries, color):
    data = encode_image(Image.new("RGB", (64, 64), color), image_format, quality=95)
    before, box_type, after = data.partition(b"colrnclx")
    assert box_type
    assert_color(before + box_type + color_primaries.to_bytes(2) + after[2:], SRGB_COLOR)


@pytest.mark.parametrize(
    "profile", [SRGB_PROFILE, b"invalid", ADOBE_PROFILE[:150]], ids=["sRGB", "invalid", "truncated"]
)
def test_srgb_or_invalid_profile_changes_no_pixel(profile):
    image = build_noise_image(300, 200)
    assert open_image(encode_image(image, "PNG", icc_profile=profile), 32).tobytes() == image.tobytes()


def test_every_photo_in_directory_is_decoded_or_gets_error(tmp_path):
    image = build_noise_image()
    image.save(tmp_path / "a.mpo", save_all=True, append_images=[build_noise_image(seed=1)])
    image.save(tmp_path / "b.jp2")
    image.save(tmp_path / "c.ppm")
    (tmp_path / "d.jxl").write_bytes(b"\xff\x0a" + bytes(100))
    image.save(tmp_path / "e.NEF", "TIFF", tiffinfo={ExifTags.Base.NewSubfileType: 1})
    *decodable_paths, jxl_path, raw_path = list_images([str(tmp_path)]).iterate_column("path")
    assert len(decodable_paths) == 3
    for path in decodable_paths:
        assert np.abs(np.asarray(open_image(path, 64), dtype=int) - np.asarray(image)).mean() < 12
    with pytest.raises(ImageError, match="supported format"):
        open_image(jxl_path, 64)
    with pytest.raises(ImageError, match="camera raw"):
        open_image(raw_path, 64)


def test_companion_is_secondary_format_beside_primary_image():
    assert find_companion_images(["a.JPG", "a.NEF", "b.nef", "c.jpg", "c.png", "d/a.jxl"]) == {"a.NEF"}
