"""Decoding images to RGB pixels. Feature extraction, batch captioning and serving all use this package."""

import io
import os
import warnings

import pillow_heif
import pyarrow as pa
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from captionry.images import archives
from captionry.images.decode import Resize, decode_image
from captionry.images.prefetch import read_ahead
from captionry.storage.paths import Location, PathLike
from captionry.utils.errors import CaptionryError, ImageError

__all__ = ["MAX_BYTES", "MAX_PIXELS", "ImageSource", "open_image", "read_ahead", "read_bytes"]

MAX_BYTES = 100 * 2**20
MAX_PIXELS = 150_000_000
# An allowlist, because some of Pillow's other plugins run external programs on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")

ImageSource = PathLike | Location | bytes | Image.Image

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit
pillow_heif.register_heif_opener(thumbnails=False)  # or validation would decode a thumbnail instead of the image


def open_image(source: ImageSource, min_side: int, resize: Resize | None = None) -> Image.Image:
    """Return the upright sRGB image. It may be reduced, to sides of at least `min_side`.

    `resize` is applied while the image still counts against the decode budget, and before the color transform.
    """
    if not isinstance(source, str | os.PathLike | Location | bytes | Image.Image):
        raise TypeError(f"Expected a path, bytes or a PIL image; got {type(source).__name__}.")
    try:
        if isinstance(source, Image.Image):
            return decode_image(source, b"", min_side, resize)
        data = read_bytes(source)
        return decode_image(_open_header(data), data, min_side, resize)
    except CaptionryError:
        raise
    except UnidentifiedImageError:
        raise ImageError(f"not an image in a supported format ({', '.join(_FORMATS)})") from None
    except Image.DecompressionBombError:
        raise ImageError(f"more pixels than the limit of {MAX_PIXELS:,}") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        raise ImageError(f"damaged or truncated ({error})") from error


def read_bytes(source: PathLike | Location | bytes) -> bytes:
    """Return the encoded image. Raises `ImageError` if it is missing, unreadable, empty or over `MAX_BYTES`."""
    try:
        data = source if isinstance(source, bytes) else archives.read_image_data(Location.from_uri(source), MAX_BYTES)
    except FileNotFoundError:
        raise ImageError("no such file") from None
    except (OSError, pa.ArrowException) as error:
        raise ImageError(f"cannot be read ({error})") from error
    if data is None or len(data) > MAX_BYTES:
        raise ImageError(f"larger than the limit of {MAX_BYTES // 2**20} MiB")
    if not data:
        raise ImageError("empty (0 bytes)")
    return data


def _open_header(data: bytes) -> Image.Image:
    """Parse and validate the header, without decoding pixels."""
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.tag_v2.get(ExifTags.Base.NewSubfileType) == 1:
        raise ImageError("a camera raw file or other TIFF whose first image is a thumbnail; export it as JPEG")
    return image
