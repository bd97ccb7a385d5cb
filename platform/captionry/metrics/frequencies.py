"""The selection of the references that CIDEr's document frequencies are counted over.

CIDEr weights an n-gram by log(images / images whose references contain it). With one image every weight is 0, and with
a few the weights barely separate "a" from "zebra". A small split therefore adds a sample of the training references,
and one empty document, which keeps every weight positive when there are no training references.
"""

import logging
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from captionry.text.tokenizer import tokenize
from captionry.utils.formatting import format_count

if TYPE_CHECKING:  # the command line imports this module at start-up, before it needs Arrow
    from captionry.data import Example

logger = logging.getLogger(__name__)

MIN_CIDER_IMAGES = 10
MAX_TRAINING_IMAGES = 1000
EMPTY_DOCUMENT = [""]


def is_small_split(image_count: int) -> bool:
    return image_count < MIN_CIDER_IMAGES


def is_cider_always_zero(references: Iterable[list[str]]) -> bool:
    """Return whether all images have the same references, in which case each n-gram has an IDF weight of 0."""
    distinct_documents = {frozenset(tuple(tokenize(text)) for text in texts) for texts in references}
    return len(distinct_documents) == 1


def get_sample_indices(training_image_count: int) -> range:
    """Return the evenly spaced indices of at most `MAX_TRAINING_IMAGES` training images."""
    step = 1 + (training_image_count - 1) // MAX_TRAINING_IMAGES
    return range(0, training_image_count, max(step, 1))


def sample_training_references(training: "Sequence[Example]", scored: "Iterable[Example]") -> list[list[str]]:
    """Return the references of the sampled training images, except images in `scored`, which are counted already."""
    scored_images = {example.image for example in scored}
    sample = training[:: get_sample_indices(len(training)).step]
    return [example.captions for example in sample if example.image not in scored_images]


def select_training_references(training: "Sequence[Example]", scored: "Sequence[Example]") -> list[list[str]]:
    """Return `sample_training_references`, and log a note about them if `scored` is a small split."""
    training_references = sample_training_references(training, scored)
    if is_small_split(len(scored)):
        logger.info(describe_small_split(len(scored), len(training_references)))
    return training_references


def describe_small_split(image_count: int, training_image_count: int) -> str:
    """Explain how CIDEr was computed for `image_count` images with `training_image_count` sampled training images."""
    method = "There are no other training references, so they are smoothed with one empty document"
    if training_image_count:
        method = f"They also count the references of {format_count(training_image_count, 'training image')}"
    return (
        f"CIDEr needs at least {MIN_CIDER_IMAGES} images for its document frequencies; got {image_count}. "
        f"{method}. This CIDEr is not comparable with pycocoevalcap's."
    )
