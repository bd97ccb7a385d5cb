"""Image captioning: data sets, encoders, models, training and bundles. This package never imports Ray."""

from typing import TYPE_CHECKING, Any

from captionry.utils.errors import CaptionryError, ImageError

if TYPE_CHECKING:
    from captionry.inference.captioner import Captioner

__all__ = ["Captioner", "CaptionryError", "ImageError"]
__version__ = "0.1.0"  # a literal, because a submitted job has the code but no package metadata


def __getattr__(name: str) -> Any:
    # Importing PyTorch takes seconds, and `--help`, `inspect` and `score` do not need it.
    if name == "Captioner":
        from captionry.inference.captioner import Captioner

        return Captioner
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
