"""The memory that decoding an image takes, and the budget that the threads of a process share."""

import contextlib
import threading
from collections.abc import Iterator

from PIL import Image, JpegImagePlugin

MAX_DECODE_BYTES = 890_000_000  # for one image
# Measured peaks, rounded up. These decoders hold whole copies of the image besides Pillow's 4 bytes per pixel.
_BYTES_PER_PIXEL = {"WEBP": 13, "TIFF": 12, "AVIF": 8.2, "HEIF": 8.2, "JPEG2000": 24}
_DEFAULT_BYTES_PER_PIXEL = 4
_ALPHA_BYTES_PER_PIXEL = 4  # the extra plane, and its share of each copy, in AVIF and HEIF
_ROW_POINTER_BYTES = 8

# glibc returns freed blocks of over 32 MiB to the system. It keeps Pillow's default 16 MiB blocks in the arena of each
# thread, so the memory of the process would grow with the thread count regardless of the budget.
Image.core.set_block_size(64 * 2**20)


class DecodeBudget:
    """A counting semaphore over bytes. A large reservation is not starved by smaller ones that arrive later."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.reserved_bytes = 0
        self._admission_lock = threading.Lock()
        self._released = threading.Condition()

    @contextlib.contextmanager
    def reserve(self, byte_count: int) -> Iterator[None]:
        """Block until `byte_count` fits. A reservation above the capacity takes the whole budget."""
        byte_count = min(byte_count, self.capacity_bytes)
        with self._admission_lock, self._released:
            self._released.wait_for(lambda: self.reserved_bytes + byte_count <= self.capacity_bytes)
            self.reserved_bytes += byte_count
        try:
            yield
        finally:
            with self._released:
                self.reserved_bytes -= byte_count
                self._released.notify()


def estimate_decode_bytes(image: Image.Image, stored_pixel_count: int) -> int:
    """Estimate the peak memory of `image.load()`. `stored_pixel_count` is the count before `image.draft`."""
    bytes_per_pixel = _BYTES_PER_PIXEL.get(image.format or "", _DEFAULT_BYTES_PER_PIXEL)
    if image.format in ("AVIF", "HEIF") and image.has_transparency_data:
        bytes_per_pixel += _ALPHA_BYTES_PER_PIXEL
    byte_count = image.height * (image.width * bytes_per_pixel + _ROW_POINTER_BYTES)
    if isinstance(image, JpegImagePlugin.JpegImageFile) and image.info.get("progressive"):
        # libjpeg keeps every 16-bit coefficient until the last scan, at any output scale.
        sample_counts = [horizontal * vertical for _, horizontal, vertical, _ in image.layer]
        byte_count += 2 * stored_pixel_count * sum(sample_counts) / max(sample_counts)
    return int(byte_count)
