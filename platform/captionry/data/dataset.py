"""The `Dataset` class: an example table with resolved image paths and complete splits."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from captionry.config.sections import DataSettings
from captionry.data.example import SPLITS, Skipped, Split
from captionry.data.splits import compute_shuffled_order
from captionry.data.table import ExampleTable
from captionry.storage.cache_keys import compute_cache_key
from captionry.storage.paths import Location
from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import format_truncated_list

ImageKey = Literal["fingerprint", "digest", "stat_fingerprint"]

_FINGERPRINT_BLOCK_ROWS = 10_000  # bounds the size of the hashed JSON; stored cache keys depend on this value


@dataclass(frozen=True)
class Dataset:
    source: Location
    image_root: Location
    layout: str
    examples: ExampleTable  # sorted by image name
    skipped: list[Skipped]
    notes: list[str]  # for display only
    validation_stride: int | None = None  # if set, every n-th training image is used as the val split
    empty_split_causes: Mapping[str, str] = field(default_factory=dict)  # for splits that could not be generated

    def split(self, split: Split | str) -> ExampleTable:
        """Return the examples of `split`, or all examples if `split` is "all"."""
        if split == "all":
            return self.examples
        if split == "val" and self.validation_stride:
            return self.split("train")[:: self.validation_stride]
        return self.examples[self.examples.is_in("split", [split])]

    def with_views(self, views: int) -> ExampleTable:
        """Return the examples to encode: every image, and `views - 1` random crops of each training image."""
        if views == 1:
            return self.examples
        crops = (example.with_view(view_index) for example in self.split("train") for view_index in range(1, views))
        return ExampleTable.from_rows(itertools.chain(self.examples, crops))

    def select_split(self, split: str) -> Dataset:
        """Return the dataset restricted to `split`, which must not be empty."""
        self.require_splits(split)
        skipped = [entry for entry in self.skipped if split in (entry.split, "all")]
        return replace(self, examples=self.split(split), skipped=skipped)

    def with_validation_limit(self, max_images: int) -> Dataset:
        """Keep at most `max_images` val images, selected by name hash so that equal limits select equal images."""
        val_indices = np.flatnonzero(self.examples.is_in("split", ["val"]))
        order = compute_shuffled_order(self.examples[val_indices])
        excess_indices = np.sort(val_indices[order[max_images:]])
        if not len(excess_indices):
            return self
        kept_indices = np.delete(np.arange(len(self.examples)), excess_indices)
        return replace(
            self,
            examples=self.examples[kept_indices],
            skipped=self.skipped + list_skipped(self.examples[excess_indices], "beyond validation.max_images"),
            notes=[*self.notes, f"Validating on {max_images:,} of the {len(val_indices):,} val images."],
        )

    def with_validation_on_train(self, max_images: int) -> Dataset:
        """Use at most `max_images` training images as the val split, for a dataset that has none."""
        stride = max(1, math.ceil(len(self.split("train")) / max_images))
        return replace(self, validation_stride=stride)

    def compute_fingerprint(self, *splits: Split, column: ImageKey = "fingerprint") -> str:
        """Hash the captions and the image keys in `column` of `splits`. Only "digest" is independent of the store."""
        return compute_cache_key(*(_hash_examples(self.split(split), column) for split in splits))

    def iterate_training_captions(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self.split("train").iterate_column("captions"))

    def drop_images(self, reasons: Mapping[str, str]) -> Dataset:
        """Move unusable images to `skipped`. `reasons` maps the path of each to its error message."""
        is_dropped = self.examples.is_in("path", reasons)
        dropped = [
            Skipped(example.image, reasons[example.path], example.split) for example in self.examples[is_dropped]
        ]
        return replace(self, examples=self.examples[~is_dropped], skipped=self.skipped + dropped)

    def describe_unusable_images(self) -> list[str]:
        """Return the name and the reason of each image that was skipped because its file is missing or unreadable."""
        return [f"{entry.image} ({entry.reason})" for entry in self.skipped if entry.split]

    def require_usable(self, settings: DataSettings) -> None:
        """Raise `CaptionryError` if no image is usable, or the unusable share exceeds `max_unusable_share`."""
        unusable_images = self.describe_unusable_images()
        total_count = len(unusable_images) + len(self.examples)
        if not self.examples or len(unusable_images) > settings.max_unusable_share * total_count:
            raise CaptionryError(
                f"{len(unusable_images):,} of {total_count:,} images under {self.image_root} cannot be used: "
                f"{format_truncated_list(unusable_images, 3)}. Replace them, specify their directory with --images, "
                f"or increase data.max_unusable_share from {settings.max_unusable_share}."
            )

    def require_splits(self, *splits: str) -> None:
        """Raise `CaptionryError`, with the cause if it is known, for the first of `splits` that is empty."""
        for split in splits:
            if not self.split(split):
                cause = self.empty_split_causes.get(split, "`captionry inspect` lists the skipped images.")
                raise CaptionryError(f"The {split} split of {self.source} requires at least 1 usable image. {cause}")

    def summarize(self) -> dict[str, Any]:
        """Return the JSON summary that `captionry inspect` and the report show."""
        splits = {split: self.split(split) for split in SPLITS}
        return {
            "source": str(self.source),
            "layout": self.layout,
            "splits": {
                split: {"images": len(examples), "captions": int(examples.count_captions().sum())}
                for split, examples in splits.items()
            },
            "validates_on_train": bool(self.validation_stride),
            "notes": self.notes,
            "skipped_counts": dict(Counter(entry.reason for entry in self.skipped).most_common()),
            "skipped": [{"image": entry.image, "reason": entry.reason} for entry in self.skipped],
        }


def list_skipped(examples: ExampleTable, reason: str) -> list[Skipped]:
    """Return a `Skipped` entry for each example. These entries have no split, so they do not count as unusable."""
    return [Skipped(image, reason) for image in examples.iterate_column("image")]


def _hash_examples(examples: ExampleTable, column: ImageKey) -> str:
    rows = zip(examples.iterate_column(column), examples.iterate_column("captions"), strict=True)
    return compute_cache_key(*map(compute_cache_key, itertools.batched(rows, _FINGERPRINT_BLOCK_ROWS)))
