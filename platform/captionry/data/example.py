"""The row types of a dataset."""

import random
from typing import Literal, NamedTuple

from captionry.images.preprocessing import Crop

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
UNKNOWN_SIZE = -1  # the `size` of an image that is embedded in Parquet


class Example(NamedTuple):
    image: str  # the image name in the caption file
    image_id: int | str  # the identifier in a results file
    captions: list[str]  # not tokenized or normalized
    split: Split | None = None
    directory: str = ""  # the directory that the layout implies, which disambiguates files with equal names
    path: str = ""  # the resolved path; empty if the file is missing
    fingerprint: str = ""  # the key of the image's features and captions in the store; see identity.py
    crop: Crop | None = None  # None is the center crop
    size: int = 0  # the file size in bytes
    groups: tuple[str, ...] = ()  # the values of `data.group_column` in the image's rows
    digest: str = ""  # the content hash; set when the dataset is read with a store, unless the image is unreadable
    stat_fingerprint: str = ""  # the hash of the file's path, size and mtime; set together with `digest`

    def with_view(self, view_index: int) -> "Example":
        """Return the example itself for view 0, and otherwise a random crop seeded by image name and `view_index`."""
        if view_index == 0:
            return self
        rng = random.Random(f"{self.image}/{view_index}")
        x_offset = round(rng.random(), 4)
        y_offset = round(rng.random(), 4)
        return self._replace(crop=(x_offset, y_offset), fingerprint=f"{self.fingerprint}@{x_offset},{y_offset}")


class Skipped(NamedTuple):
    image: str
    reason: str
    split: Split | None = None  # set only if the image is skipped because its file is missing or unreadable
