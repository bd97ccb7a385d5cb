"""A synthetic dataset in the COCO layout. Each image shows one colored shape on a plain background."""

import io
import itertools
import math
import random
from typing import NamedTuple

from PIL import Image, ImageDraw

from captionry.storage.paths import Location


class _Polygon(NamedTuple):
    vertex_count: int
    odd_radius_ratio: float  # the radius of the odd vertices, relative to that of the even vertices
    start_degrees: int  # the angle of the first vertex


COLORS = {
    "red": (220, 30, 30),
    "green": (30, 165, 60),
    "blue": (35, 80, 230),
    "yellow": (245, 215, 20),
    "purple": (150, 40, 190),
}
SHAPES = {
    "circle": _Polygon(48, 1.0, 0),
    "square": _Polygon(4, 1.0, 45),
    "triangle": _Polygon(3, 1.0, -90),
    "star": _Polygon(10, 0.42, -90),
}
_BACKGROUND_LEVELS = {"white": 240, "black": 15}
_CAPTION_TEMPLATES = (
    "A {colour} {shape} on a {background} background.",
    "A {colour} {shape} against a {background} background.",
    "There is a {colour} {shape} on a {background} background.",
    "A {shape} that is {colour}, on {background}.",
    "A picture of a {colour} {shape}.",
)
_IMAGE_SIZE = 160
_MARGIN = 8


class SyntheticImage(NamedTuple):
    png: bytes
    colour: str
    shape: str
    background: str

    def is_described_by(self, caption: str) -> bool:
        """Return whether `caption` contains this image's color and shape, and no other color or shape."""
        return set(caption.split()) & {*COLORS, *SHAPES} == {self.colour, self.shape}


def draw_images(count: int, seed: str) -> list[SyntheticImage]:
    """Return `count` images. Any 20 consecutive images cover every combination of color and shape."""
    rng = random.Random(seed)
    combinations = list(itertools.product(COLORS, SHAPES))
    rng.shuffle(combinations)
    return [_draw_image(color, shape, rng) for color, shape in itertools.islice(itertools.cycle(combinations), count)]


def write_shapes(directory: Location, sizes: dict[str, int]) -> None:
    """Write `sizes[split]` images and their captions for each split whose annotation file does not exist yet."""
    id_counter = itertools.count(1)
    for split, image_count in sizes.items():
        annotation_file = directory / "annotations" / f"captions_{split}.json"
        image_ids = list(itertools.islice(id_counter, image_count))
        if annotation_file.is_file():
            continue
        images = []
        annotations = []
        for image_id, image in zip(image_ids, draw_images(image_count, split), strict=True):
            file_name = f"{image_id:05}.png"
            (directory / split / file_name).write_bytes(image.png)
            images.append({"id": image_id, "file_name": file_name})
            for template in _CAPTION_TEMPLATES:
                annotations.append({"image_id": image_id, "caption": template.format(**image._asdict())})
        annotation_file.write_json({"images": images, "annotations": annotations})


def _draw_image(color: str, shape: str, rng: random.Random) -> SyntheticImage:
    background = rng.choice(list(_BACKGROUND_LEVELS))
    gray_level = _BACKGROUND_LEVELS[background] + rng.randint(-12, 12)
    radius = rng.uniform(0.22, 0.38) * _IMAGE_SIZE
    center_x = rng.uniform(radius + _MARGIN, _IMAGE_SIZE - radius - _MARGIN)
    center_y = rng.uniform(radius + _MARGIN, _IMAGE_SIZE - radius - _MARGIN)
    polygon = SHAPES[shape]
    start_degrees = polygon.start_degrees + rng.randint(-12, 12)
    fill = tuple(channel + rng.randint(-10, 10) for channel in COLORS[color])

    vertices = []
    for index in range(polygon.vertex_count):
        angle = math.radians(start_degrees + 360 * index / polygon.vertex_count)
        vertex_radius = radius * polygon.odd_radius_ratio if index % 2 else radius
        vertices.append((center_x + vertex_radius * math.cos(angle), center_y + vertex_radius * math.sin(angle)))
    image = Image.new("RGB", (_IMAGE_SIZE, _IMAGE_SIZE), (gray_level, gray_level, gray_level))
    ImageDraw.Draw(image).polygon(vertices, fill=fill)
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return SyntheticImage(buffer.getvalue(), color, shape, background)
