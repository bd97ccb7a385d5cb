"""The best, the worst and some random validation images, with their thumbnails and attention maps."""

import base64
import io
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from captionry.bundle import Bundle
from captionry.data import Dataset
from captionry.encoders.spec import EncoderSpec
from captionry.features.store import FeatureReader
from captionry.images import open_image
from captionry.report.schema import Report
from captionry.text.vocabulary import UNKNOWN, Vocabulary
from captionry.utils.errors import ImageError

_MAX_GROUP_SIZE = 6
_MAX_THUMBNAIL_SIDE = 240
_MAX_OPACITY = 215


class AttentionOverlays(NamedTuple):
    """The attention maps of one caption, each as the data URL of a translucent image."""

    mean: str  # over all words
    by_word: list[tuple[str, str]]  # each word, with any leading space; empty if the model attends once per caption


class Thumbnail(NamedTuple):
    url: str  # a data URL
    crop: list[float]  # the encoder's input region in percent: left, top, width, height
    attention: AttentionOverlays | None


def select_examples(cider: np.ndarray) -> dict[str, list[int]]:
    """Return disjoint image indices by group, from the per-image scores `cider` of shape (images,)."""
    group_size = min(_MAX_GROUP_SIZE, len(cider) // 3)
    ranking = np.argsort(-cider, stable=True).tolist()
    remaining = np.random.default_rng(0).permutation(ranking[group_size : len(ranking) - group_size])
    return {
        "best": ranking[:group_size],
        "worst": ranking[::-1][:group_size],
        "random": remaining[:_MAX_GROUP_SIZE].tolist(),
    }


def get_gallery_captions(report: Report, dataset: Dataset) -> dict[int, str]:
    """Return the selected model's captions of the images in `report.examples`, by validation index."""
    captions = {example.image: example.captions[report.selected.phase] for example in report.examples}
    names = dataset.split("val").iterate_column("image")
    return {index: captions[name] for index, name in enumerate(names) if name in captions}


@torch.no_grad()
def compute_attention_overlays(
    bundle: Bundle, features: FeatureReader, captions: Mapping[int, str]
) -> dict[int, AttentionOverlays]:
    """Run the first generator of `bundle` on `captions`. Their keys, and those of the result, index `features`.

    The result is empty if the generator has no attention or the encoder has no spatial grid.
    """
    grid_size = bundle.encoder.grid
    if grid_size <= 1:
        return {}
    generator = bundle.generator
    token_ids = bundle.vocabulary.get_ids_by_token()
    overlays = {}
    for index, caption in captions.items():
        words = bundle.vocabulary.split(caption)[: bundle.recipe.text.max_length] or [""]
        tokens = torch.tensor([[token_ids.get(word, UNKNOWN) for word in words]])
        maps = generator.compute_attention_maps(generator.encode_inputs(features.read([index])), tokens)
        if maps is None:
            continue
        weights = maps[0].unflatten(-1, (grid_size, -1))  # (words or 1, grid_size, grid_size)
        by_word = []
        if len(weights) > 1:
            word_overlays = [_render_overlay(word_weights.numpy()) for word_weights in weights]
            by_word = list(zip(_format_words(bundle.vocabulary, words), word_overlays, strict=True))
        overlays[index] = AttentionOverlays(_render_overlay(weights.mean(0).numpy()), by_word)
    return overlays


def render_thumbnails(
    report: Report, dataset: Dataset, encoder: EncoderSpec, overlays: Mapping[int, AttentionOverlays]
) -> dict[str, Thumbnail]:
    """Return the thumbnails of `report.examples` by image name. `overlays` is keyed by validation index."""
    examples = dataset.split("val")
    thumbnails = {}
    for index in get_gallery_captions(report, dataset):
        example = examples[index]
        try:
            image = open_image(dataset.image_root.with_path(example.path), _MAX_THUMBNAIL_SIDE)
        except ImageError:
            continue  # A file that was removed during the run must not prevent the report.
        top_left, bottom_right = (
            np.reshape(encoder.preprocessing.compute_crop_box(*image.size), (2, 2)) / image.size * 100
        )
        crop = np.concatenate([top_left, bottom_right - top_left]).round(1).tolist()
        image.thumbnail((_MAX_THUMBNAIL_SIDE, _MAX_THUMBNAIL_SIDE))
        thumbnails[example.image] = Thumbnail(_encode_data_url(image, "jpeg"), crop, overlays.get(index))
    return thumbnails


def _format_words(vocabulary: Vocabulary, words: list[str]) -> list[str]:
    """Return the text that each word or subword appends to the caption."""
    prefixes = [vocabulary.join(words[:count]) for count in range(len(words) + 1)]
    return [current[len(previous) :] for previous, current in itertools.pairwise(prefixes)]


def _render_overlay(weights: np.ndarray) -> str:
    """Return a black image that is transparent at the highest weight. The browser interpolates it."""
    opacity = (_MAX_OPACITY * (1 - weights / max(weights.max(), 1e-9))).astype(np.uint8)
    return _encode_data_url(Image.fromarray(np.dstack([np.zeros_like(opacity), opacity])), "png")


def _encode_data_url(image: Image.Image, image_format: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
