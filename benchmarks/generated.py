"""Synthetic data with the sizes and statistics of Flickr8k, in its layout."""

import io
import itertools
import string
from pathlib import Path

import numpy as np
from PIL import Image

FLICKR8K_IMAGES = 8000
PHOTO_SIZE = (500, 375)
PHONE_PHOTO_SIZE = (4000, 3000)

_WORDS = ["w" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=3)][:2500]
_CAPTIONS = 5
_DISTINCT_IMAGE_COUNT = 64


def generate_photo(seed: int, size: tuple[int, int] = PHOTO_SIZE) -> bytes:
    """Return smooth noise with grain, which compresses about as well as a photograph."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (24, 32, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
    pixels = np.asarray(coarse) + random.normal(0, 12, (size[1], size[0], 1)).astype(np.int16)
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=92)
    return file.getvalue()


def make_distinct(jpeg: bytes, name: str) -> bytes:
    """Append `name` after the end marker. The pixels stay the same, and Captionry treats the file as another image."""
    return jpeg + name.encode()


def write_dataset(directory: Path, images: int, size: tuple[int, int]) -> Path:
    """Three quarters are for training. Words follow Zipf's law, and captions have 11 of them on average."""
    tokens = directory / "Flickr8k.token.txt"
    if tokens.exists():
        return directory
    (directory / "images").mkdir(parents=True, exist_ok=True)
    names = [f"{number:07}.jpg" for number in range(images)]
    for name, jpeg in zip(names, itertools.cycle(generate_photo(seed, size) for seed in range(_DISTINCT_IMAGE_COUNT))):
        (directory / "images" / name).write_bytes(make_distinct(jpeg, name))
    for split, part in zip(("train", "dev", "test"), np.split(names, [images * 6 // 8, images * 7 // 8]), strict=True):
        (directory / f"Flickr_8k.{split}Images.txt").write_text("\n".join(part))

    random = np.random.default_rng(0)
    lengths = random.gamma(8, 1.35, images * _CAPTIONS).round().clip(2, 35).astype(int)
    probabilities = 1 / np.arange(1, len(_WORDS) + 1)
    words = iter(random.choice(len(_WORDS), lengths.sum(), p=probabilities / probabilities.sum()).tolist())
    lines = (
        f"{names[number // _CAPTIONS]}#{number % _CAPTIONS}\t{' '.join(_WORDS[next(words)] for _ in range(length))}\n"
        for number, length in enumerate(lengths)
    )
    tokens.write_text("".join(lines))
    return directory
