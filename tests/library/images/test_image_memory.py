"""Reduction of huge images, and the decode budget. Lowered limits simulate images of 150 million pixels."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image

from captionry import CaptionryError, ImageError, images
from captionry.images import decode, open_image
from captionry.images.budget import DecodeBudget
from support.factories import build_noise_image, encode_image

TIMEOUT_SECONDS = 60


def create_image(mode, width=1300, height=1100):
    image = build_noise_image(width, height)
    if mode in ("I;16", "F"):
        values = np.asarray(image.convert("L"))
        return Image.fromarray(values.astype(np.uint16) * 257 if mode == "I;16" else values.astype(np.float32) / 255)
    image = image.convert(mode)
    if mode in ("RGBA", "LA"):
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    return image


def encode_rotated(image, image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encode_image(
        image, image_format, exif=exif.tobytes(), compress_level=0, method=0, enc_params={"preset": "ultrafast"}
    )


def measure_difference(actual, expected):
    return np.abs(np.asarray(actual, dtype=int) - np.asarray(expected.resize(actual.size, Image.Resampling.BOX))).mean()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_huge_png_is_reduced_at_default_limits():
    assert open_image(encode_image(Image.new("1", (9000, 9000)), "PNG"), 500).size == (500, 500)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "LA", "1", "CMYK"])
def test_tiled_conversion_equals_whole_image_conversion(mode):
    image = create_image(mode)
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    assert open_image(encode_image(image, "TIFF"), 32).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("image_format", "mode"), [*(("PNG", mode) for mode in ("RGB", "RGBA", "P", "I;16")), ("TIFF", "F")]
)
def test_reduced_image_matches_full_image(image_format, mode, monkeypatch):
    data = encode_rotated(create_image(mode), image_format)
    expected = open_image(data, 110)
    monkeypatch.setattr(decode, "MAX_UNREDUCED_PIXELS", 10**6)
    actual = open_image(data, 110)
    assert actual.size == (110, 130)
    assert measure_difference(actual, expected) < 1


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [
        ("HEIF", "RGB"),
        ("WEBP", "RGB"),
        ("WEBP", "RGBA"),
        *(("TIFF", mode) for mode in ("RGB", "RGBA", "P", "L", "LA", "I;16")),
    ],
)
def test_low_memory_decoder_matches_full_image(image_format, mode, monkeypatch):
    data = encode_rotated(create_image(mode, 600, 400), image_format)
    expected = open_image(data, 100)
    monkeypatch.setattr(decode, "MAX_UNREDUCED_PIXELS", 10**5)
    monkeypatch.setattr(decode, "MAX_DECODE_BYTES", 10**6)
    actual = open_image(data, 100)
    assert (actual.size, actual.mode) == ((100, 150), "RGB")
    assert measure_difference(actual, expected) < 3
    with pytest.raises(ImageError):
        open_image(data[: len(data) // 2], 100)


def test_image_over_memory_limit_is_refused(monkeypatch):
    monkeypatch.setattr(decode, "MAX_DECODE_BYTES", 10**6)
    image = build_noise_image(800, 800)
    open_image(encode_image(image), 100)
    with pytest.raises(ImageError, match="800 x 800 JPEG image needs about"):
        open_image(encode_image(image, progressive=True), 100)


def test_concurrent_decodes_share_one_budget(monkeypatch):
    data = encode_image(build_noise_image(500, 500), "BMP")
    budget = DecodeBudget(4 * 10**6)  # fits one such image
    monkeypatch.setattr(decode, "BUDGET", budget)
    reservations = []

    def record_reservation(image):
        reservations.append(budget.reserved_bytes)
        return image

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: open_image(data, 32, record_reservation), range(16)))
    assert len(set(reservations)) == 1
    assert budget.capacity_bytes / 2 < reservations[0] <= budget.capacity_bytes
    with pytest.raises(ImageError):
        open_image(data[:-1000], 32)
    assert budget.reserved_bytes == 0


def test_large_reservation_is_not_overtaken():
    budget = DecodeBudget(10)
    admitted = []

    def record_admission(byte_count):
        with budget.reserve(byte_count):
            admitted.append(budget.reserved_bytes)

    large = threading.Thread(target=record_admission, args=[99], daemon=True)
    small = threading.Thread(target=record_admission, args=[1], daemon=True)
    with budget.reserve(5):
        large.start()
        wait_until(budget._admission_lock.locked)
        small.start()
        small.join(0.1)
        assert admitted == []
    large.join(TIMEOUT_SECONDS)
    small.join(TIMEOUT_SECONDS)
    assert admitted == [10, 1]


def test_callers_image_stays_usable():
    image = create_image("RGBA", 64, 48)
    expected = image.tobytes()
    open_image(image, 8)
    assert image.tobytes() == expected


def test_storage_error_is_not_attributed_to_image(monkeypatch, tmp_path):
    error = CaptionryError("The storage is unavailable.")

    def raise_error(*_):
        raise error

    monkeypatch.setattr(images.archives, "read_image_data", raise_error)
    with pytest.raises(CaptionryError) as raised:
        open_image(tmp_path / "a.jpg", 32)
    assert raised.value is error
