"""Resizing and cropping an image for an encoder. The parameters come from its checkpoint and are stored in bundles."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from pydantic import BaseModel

from captionry.images import ImageSource, open_image

Crop = tuple[float, float]  # the horizontal and vertical offset, as fractions of the margin
_CENTER_CROP = (0.5, 0.5)


class View(NamedTuple):
    source: ImageSource
    crop: Crop | None


class Preprocessing(BaseModel, frozen=True):
    size: tuple[int, int]  # the encoder's input: height, width
    resize: tuple[int, int]  # the image is scaled to this, then center-cropped to `size`
    keep_aspect: bool  # preserve the aspect ratio, and scale until the image covers `resize`
    resample: str
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    @classmethod
    def from_timm(cls, config: dict[str, Any]) -> Preprocessing:
        _, height, width = config["input_size"]
        crop_fraction = config.get("crop_pct") or 0.875
        return cls(
            size=(height, width),
            resize=(math.floor(height / crop_fraction), math.floor(width / crop_fraction)),
            keep_aspect=config.get("crop_mode") != "squash",
            resample=config.get("interpolation", "bicubic"),
            mean=config["mean"],
            std=config["std"],
        )

    @classmethod
    def from_transformers(cls, config: dict[str, Any]) -> Preprocessing:
        shortest_edge = config["size"].get("shortest_edge")
        resize = (
            (shortest_edge, shortest_edge) if shortest_edge else (config["size"]["height"], config["size"]["width"])
        )
        crop = config.get("crop_size") if config.get("do_center_crop") else None
        return cls(
            size=(crop["height"], crop["width"]) if crop else resize,
            resize=resize,
            keep_aspect=bool(shortest_edge),
            resample=Image.Resampling(config["resample"]).name.lower(),
            mean=config["image_mean"],
            std=config["image_std"],
        )

    def load_pixels(self, source: ImageSource | View) -> np.ndarray:
        """Return the encoder's input as uint8 [height, width, 3]. Raises `ImageError`."""
        view = source if isinstance(source, View) else View(source, crop=None)

        def crop_and_resize(image: Image.Image) -> Image.Image:
            # Crop and scale in one step: scaling a very elongated image first would take gigabytes.
            box = self.compute_crop_box(image.width, image.height, view.crop)
            return image.resize(self.size[::-1], Image.Resampling[self.resample.upper()], box)

        # Decode at twice the target size, so that `resample` does the last halving instead of the JPEG decoder.
        return np.asarray(open_image(view.source, min_side=2 * max(self.resize), resize=crop_and_resize))

    def compute_crop_box(
        self, image_width: int, image_height: int, crop: Crop | None = None
    ) -> tuple[float, float, float, float]:
        """Return the region of the image that the encoder receives, as left, top, right and bottom."""
        height, width = self.size
        scaled_height, scaled_width = self.resize
        if self.keep_aspect:
            scale = max(scaled_height / image_height, scaled_width / image_width)
            scaled_height = max(scaled_height, int(image_height * scale))
            scaled_width = max(scaled_width, int(image_width * scale))
        horizontal_offset, vertical_offset = crop or _CENTER_CROP
        left = int((scaled_width - width) * horizontal_offset)
        top = int((scaled_height - height) * vertical_offset)
        return (
            left * image_width / scaled_width,
            top * image_height / scaled_height,
            (left + width) * image_width / scaled_width,
            (top + height) * image_height / scaled_height,
        )
