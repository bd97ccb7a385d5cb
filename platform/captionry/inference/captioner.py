"""Captioning images with one or more bundles. The command line and the server both use `Captioner`."""

import math
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, overload

import numpy as np
import torch

from captionry import starter
from captionry.config.sections import CaptionOptions
from captionry.decoding import decode_candidates
from captionry.encoders.encoder import Encoder
from captionry.encoders.features import Features
from captionry.images import ImageSource, read_ahead
from captionry.inference.ensemble import Ensemble, Paths
from captionry.utils.devices import select_device
from captionry.utils.errors import ImageError

_MIN_CHUNK_SIZE = 32


class Candidate(NamedTuple):
    caption: str
    log_probability: float  # summed over the tokens, without temperature or length penalty
    confidence: float | None  # from 0 to 1; None if the model is not calibrated


class Captioner:
    """Images are paths, bytes or PIL images. Keyword options are a recipe's `decoding` keys, and `max_length`."""

    def __init__(
        self,
        model: Ensemble,
        device: str | torch.device | None = None,
        loaded: dict[str, Encoder] | None = None,
    ) -> None:
        """`loaded` caches encoders by `EncoderSpec.key`. Captioners that receive one dictionary share encoders."""
        self.model = model
        self.device = torch.device(device) if device else select_device()
        encoder_cache = {} if loaded is None else loaded
        for spec in model.encoders:
            if spec.key not in encoder_cache:
                encoder_cache[spec.key] = Encoder(spec, self.device)
        self._encoders = [encoder_cache[spec.key] for spec in model.encoders]
        self._decoder = model.decoder.to(self.device)
        self._confidence = model.confidence.to(self.device) if model.confidence else None

    @classmethod
    def load(
        cls, model: Paths = starter.NAME, *, encoder: Paths | None = None, device: str | torch.device | None = None
    ) -> "Captioner":
        """Load a bundle or a run, or a list of them as an ensemble. The directory `encoder` replaces the hub."""
        return cls(Ensemble.load(model, encoder), device)

    @overload
    def caption(self, images: ImageSource, **decoding: Any) -> str: ...
    @overload
    def caption(self, images: Iterable[ImageSource], **decoding: Any) -> list[str]: ...
    def caption(self, images: ImageSource | Iterable[ImageSource], **decoding: Any) -> str | list[str]:
        """Return a caption for one image, or a list for several. The first invalid image raises `ImageError`."""
        if isinstance(images, str | bytes) or not isinstance(images, Iterable):
            return self.caption([images], **decoding)[0]
        sources = list(images)
        captions = []
        for index, (source, result) in enumerate(zip(sources, self.stream(sources, **decoding), strict=True)):
            if isinstance(result, ImageError):
                name = source if isinstance(source, str | os.PathLike) else f"Image {index + 1}"
                raise ImageError(f"{name}: {result}")
            captions.append(result)
        return captions

    def stream(self, images: Iterable[ImageSource], **decoding: Any) -> Iterator[str | ImageError]:
        """Yield a caption or an error for each image, in order and in bounded memory."""
        for result in self.stream_scored(images, **decoding):
            yield result if isinstance(result, ImageError) else result.caption

    def stream_scored(self, images: Iterable[ImageSource], **decoding: Any) -> Iterator[Candidate | ImageError]:
        """Yield what `stream` does, with the log-probability and the confidence of each caption."""
        options = self.model.resolve_options(decoding)
        chunk_size = max(_MIN_CHUNK_SIZE, self._encoders[0].batch_size)
        for errors, pixels in read_ahead(self.load_pixels, images, chunk_size, torch.get_num_threads()):
            candidates = iter(self._decode_candidates(self.encode(pixels), options, 1) if pixels else [])
            for error in errors:
                yield error or next(candidates)[0]

    def best(self, image: ImageSource, n: int = 3, **decoding: Any) -> list[Candidate]:
        """Return up to `n` distinct captions, with the highest-ranked first."""
        features = self.encode([self.load_pixels(image)])
        return self.generate_candidates(features, self.model.resolve_options(decoding | {"n": n}))[0]

    def load_pixels(self, image: ImageSource) -> list[np.ndarray]:
        """Return each encoder's input, [height, width, 3], or raise `ImageError`. This method is thread-safe."""
        return [spec.preprocessing.load_pixels(image) for spec in self.model.encoders]

    def encode(self, pixels: list[list[np.ndarray]]) -> Features:
        """Run the encoders on `pixels`, indexed by image and then by encoder, and return the decoder's input."""
        features = [
            encoder.encode([image_pixels[index] for image_pixels in pixels])
            for index, encoder in enumerate(self._encoders)
        ]
        return self.model.join_features(features).to(self.device)

    def generate_candidates(self, features: Features, options: CaptionOptions) -> list[list[Candidate]]:
        """Return up to `options.n` distinct captions for each image."""
        results = []
        for image_candidates in self._decode_candidates(features, options, options.n):
            distinct: dict[str, Candidate] = {}
            for candidate in image_candidates:
                # A tiny vocabulary may have fewer than `n` possible captions.
                if candidate.caption and math.isfinite(candidate.log_probability):
                    distinct.setdefault(candidate.caption, candidate)
            results.append(list(distinct.values()))
        return results

    def _decode_candidates(self, features: Features, options: CaptionOptions, count: int) -> list[list[Candidate]]:
        token_ids, log_probabilities = decode_candidates(self._decoder, features, options, options.max_length, count)
        confidences = [[None] * token_ids.shape[1]] * len(token_ids)
        if self._confidence:
            confidences = self._confidence(features.pooled, token_ids, log_probabilities).tolist()
        texts = [map(self.model.vocabulary.to_text, captions) for captions in token_ids.tolist()]
        rows = zip(texts, log_probabilities.tolist(), confidences, strict=True)
        return [list(map(Candidate, *row)) for row in rows]
