"""Converting an image's mode to 8-bit RGB, and its color space to sRGB."""

import contextlib
import functools
import io
import struct

import numpy as np
from PIL import Image, ImageCms

# Vendors' sRGB profiles differ from each other by up to 1.8 levels on average; the nearest other spaces by 4.6.
_SRGB_TOLERANCE_LEVELS = 2
# By ITU-T H.273 ColourPrimaries: the XYZ coordinates of red, green and blue, adapted to D50.
_COLORANTS = {
    9: ((0.67348, 0.27904, -0.00194), (0.16567, 0.67534, 0.02998), (0.12505, 0.04562, 0.79688)),  # BT.2020
    12: ((0.51512, 0.24120, -0.00105), (0.29198, 0.69225, 0.04189), (0.15710, 0.06657, 0.78407)),  # Display P3
}
_NCLX_BOX = b"colrnclx"
_AVIF_HEADER_BYTES = 2**16


def convert_to_rgb(image: Image.Image, white_level: int) -> Image.Image:
    """Composite on white. Each output pixel depends only on its input pixel, so `image` may be a tile."""
    if image.mode[0] in "IF":  # Pillow's own conversion clips at 255, which makes the image white
        values = np.nan_to_num(np.asarray(image))
        image = Image.fromarray((values.clip(0, white_level) * (255 / white_level)).round().astype(np.uint8))
    profile = image.info.get("icc_profile")
    if image.mode == "CMYK" and profile:
        transform = _build_transform(profile, "CMYK")
        image = transform.apply(image) if transform else image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def find_srgb_transform(image: Image.Image, data: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return the transform for the output of `convert_to_rgb`, or None if that is sRGB. `data` is the file."""
    profile = image.info.get("icc_profile") or _build_nclx_profile(_read_color_primaries(image, data))
    if not isinstance(profile, bytes) or image.mode == "CMYK":
        return None
    is_gray = profile[16:20] == b"GRAY" and Image.getmodebase(image.mode) == "L"
    return _build_transform(profile, "L" if is_gray else "RGB")


def apply_transform(image: Image.Image, transform: ImageCms.ImageCmsTransform) -> Image.Image:
    return transform.apply(image.convert(transform.input_mode))


@functools.lru_cache(maxsize=16)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for a profile that is invalid for `mode`, which viewers ignore too, or equivalent to sRGB."""
    with contextlib.suppress(ImageCms.PyCMSError):
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
        if mode == "CMYK" or _measure_mean_change(transform) > _SRGB_TOLERANCE_LEVELS:
            return transform
    return None


def _measure_mean_change(transform: ImageCms.ImageCmsTransform) -> float:
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    colors = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    before = Image.fromarray(colors).convert(transform.input_mode).convert("RGB")
    after = apply_transform(before, transform)
    return float(np.abs(np.asarray(after, dtype=int) - np.asarray(before)).mean())


def _read_color_primaries(image: Image.Image, data: bytes) -> int | None:
    """HEIF and AVIF may name their color space by an H.273 code (nclx) instead of embedding a profile."""
    if image.format == "AVIF":  # Pillow does not expose the box
        box_content = data[:_AVIF_HEADER_BYTES].partition(_NCLX_BOX)[2]
        return int.from_bytes(box_content[:2])
    return image.info.get("nclx_profile", {}).get("color_primaries")


@functools.cache
def _build_nclx_profile(color_primaries: int | None) -> bytes | None:
    """Return sRGB's profile with other primaries, since Pillow cannot create a profile from primaries."""
    if color_primaries not in _COLORANTS:
        return None
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, colorant in zip((b"rXYZ", b"gXYZ", b"bXYZ"), _COLORANTS[color_primaries], strict=True):
        (tag_offset,) = struct.unpack_from(">I", profile, profile.index(tag) + len(tag))
        fixed_point_values = [round(value * 2**16) for value in colorant]
        struct.pack_into(">3i", profile, tag_offset + 8, *fixed_point_values)
    return bytes(profile)
