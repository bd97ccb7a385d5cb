"""Decoding an opened image to upright sRGB pixels in bounded memory."""

import contextlib
import math
from collections.abc import Callable, Iterator

import numpy as np
import pillow_heif
from PIL import ExifTags, Image

from captionry.images.budget import MAX_DECODE_BYTES, DecodeBudget, estimate_decode_bytes
from captionry.images.color import apply_transform, convert_to_rgb, find_srgb_transform
from captionry.utils.errors import ImageError

# Stored features depend on this value: an sRGB image of up to this many pixels is never reduced here.
MAX_UNREDUCED_PIXELS = 2**26
_MAX_REDUCED_PIXELS = 2**24
_TILE_SIDE = 1024
_RGB_BYTES_PER_PIXEL = 4
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Box = tuple[int, int, int, int]
Resize = Callable[[Image.Image], Image.Image]

BUDGET = DecodeBudget(1_000_000_000)


def decode_image(image: Image.Image, data: bytes, min_side: int, resize: Resize | None) -> Image.Image:
    """Decode `image`, which was opened from `data` and is closed here. With empty `data` it belongs to the caller."""
    stored_width, stored_height = image.size
    if data:
        image.draft(None, (min_side, min_side))
    pixel_count = image.width * image.height
    transform = find_srgb_transform(image, data)
    is_reduced = pixel_count > MAX_UNREDUCED_PIXELS or transform is not None
    factor = _compute_reduction_factor(image, min_side) if is_reduced else 1

    decode_bytes = estimate_decode_bytes(image, stored_width * stored_height)
    low_memory_decoder = None
    if data and decode_bytes > MAX_DECODE_BYTES:
        low_memory_decoder = _find_low_memory_decoder(image)
        if low_memory_decoder is None:
            raise ImageError(
                f"decoding this {stored_width} x {stored_height} {image.format} image needs about "
                f"{decode_bytes // 10**6:,} MB, over the limit of {MAX_DECODE_BYTES // 10**6} MB; "
                "downscale it, or convert it to PNG or baseline JPEG"
            )
        decode_bytes = MAX_DECODE_BYTES
    output_bytes = pixel_count // factor**2 * _RGB_BYTES_PER_PIXEL

    with BUDGET.reserve(len(data) + decode_bytes + output_bytes), contextlib.ExitStack() as stack:
        if data:  # a traceback would keep the pixels of a damaged file allocated after the reservation ends
            stack.callback(image.close)
        if low_memory_decoder:
            result = low_memory_decoder(image, data, factor)
        else:
            result = _decode_with_pillow(image, factor)
            transpose = _read_transpose(image)
            if result is not image:
                stack.close()
            if transpose is not None:
                result = result.transpose(transpose)
        if resize:
            result = resize(result)
        if transform and low_memory_decoder is not _decode_with_libvips:
            result = apply_transform(result, transform)
        if result is image:
            stack.pop_all()
        return result


def _compute_reduction_factor(image: Image.Image, min_side: int) -> int:
    """Keep `min_side` pixels on each side, unless the image is so elongated that the result would stay large."""
    min_factor = math.ceil(math.sqrt(image.width * image.height / _MAX_REDUCED_PIXELS))
    return max(min_factor, min(*image.size, _TILE_SIDE * min_side) // min_side)


def _decode_with_pillow(image: Image.Image, factor: int) -> Image.Image:
    image.load()
    if image.mode == "RGB" and not image.has_transparency_data:
        return image.reduce(factor) if factor > 1 else image
    white_level = _find_white_level(image)
    return _reduce_tiles(lambda box: convert_to_rgb(image.crop(box), white_level), image.size, factor)


def _reduce_tiles(read_tile: Callable[[Box], Image.Image], size: tuple[int, int], factor: int) -> Image.Image:
    """Assemble the reduced image from RGB tiles. Each conversion of a whole image would allocate another copy."""
    width, height = size
    result = Image.new("RGB", (math.ceil(width / factor), math.ceil(height / factor)))
    for box in _iterate_boxes(size, _TILE_SIDE // factor * factor):
        result.paste(read_tile(box).reduce(factor), (box[0] // factor, box[1] // factor))
    return result


def _iterate_boxes(size: tuple[int, int], side: int) -> Iterator[Box]:
    width, height = size
    for top in range(0, height, side):
        for left in range(0, width, side):
            yield left, top, min(left + side, width), min(top + side, height)


def _find_white_level(image: Image.Image) -> int:
    """The 32-bit modes declare no range, so it is inferred from the maximum value."""
    if image.mode not in ("I", "F"):
        return 65535
    maximum = max(np.nan_to_num(np.asarray(image.crop(box))).max() for box in _iterate_boxes(image.size, _TILE_SIDE))
    return next((level for level in (1, 255) if maximum <= level), 65535)


def _read_transpose(image: Image.Image) -> Image.Transpose | None:
    """Call this after `image.load()`, which applies the orientation of a TIFF and removes its tag.

    Pillow's `exif_transpose` also rewrites the tags, and fails on malformed ones that a viewer ignores.
    """
    with contextlib.suppress(Exception):
        return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _find_low_memory_decoder(image: Image.Image) -> Callable[[Image.Image, bytes, int], Image.Image] | None:
    """These return the upright, reduced RGB image, and avoid the copies that Pillow's plugins make."""
    if image.format in ("WEBP", "TIFF") and image.mode not in ("I", "F"):
        return _decode_with_libvips
    if image.format == "HEIF" and image.mode == "RGB" and image.info.get("bit_depth") == 8:
        return _decode_with_libheif
    return None


def _decode_with_libheif(header: Image.Image, data: bytes, factor: int) -> Image.Image:
    pixels = np.asarray(pillow_heif.open_heif(data))  # a view of libheif's buffer

    def read_tile(box: Box) -> Image.Image:
        left, top, right, bottom = box
        return Image.fromarray(pixels[top:bottom, left:right])

    return _reduce_tiles(read_tile, header.size, factor)


def _decode_with_libvips(header: Image.Image, data: bytes, factor: int) -> Image.Image:
    """libvips reduces while it decodes. It also applies the orientation and the color profile."""
    import pyvips

    pyvips.cache_set_max(0)  # its operation cache would keep the decoder's buffers
    longest_side = max(header.size) // factor
    image = pyvips.Image.thumbnail_buffer(data, longest_side, output_profile="srgb", option_string="fail_on=error")
    image = image.colourspace("srgb")
    if image.hasalpha():
        image = image.flatten(background=255)
    return Image.frombytes("RGB", (image.width, image.height), image[:3].cast("uchar").write_to_memory())
