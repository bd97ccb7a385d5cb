"""Caption-to-image retrieval within a split: recall at 1 and at 5, by SigLIP similarity."""

import torch
from torch import Tensor
from torch.nn import functional

from captionry.encoders.text_encoder import TextEncoder
from captionry.features.input_sources import InputSource
from captionry.utils.devices import select_device
from captionry.utils.events import Progress, ignore_event

_CHUNK_SIZE = 512
_RECALL_CUTOFFS = (1, 5)


class Retrieval:
    """Ranks the images of a split by their cosine similarity to a caption."""

    def __init__(self, text_tower: TextEncoder, source: InputSource, progress: Progress = ignore_event) -> None:
        """`source` has the features of the split, from the image tower of the same model as `text_tower`."""
        self._text_tower = text_tower
        self.progress = progress
        embedding_chunks = []
        for start in range(0, len(source), _CHUNK_SIZE):
            features = source.read(range(start, min(start + _CHUNK_SIZE, len(source))))
            embedding_chunks.append(functional.normalize(features.pooled.float()))
        self.images = torch.cat(embedding_chunks)  # [images, width]

    def encode(self, captions: list[str]) -> Tensor:
        """Return embeddings in the same space as `images`, [captions, width]."""
        return self._text_tower.encode(captions, select_device(), self.progress)

    def __call__(self, captions: list[str], image_indices: list[int]) -> dict[str, float]:
        """Return the recall at each cutoff. `image_indices` has the index of each caption's image in the split."""
        embedding_chunks = self.encode(captions).split(_CHUNK_SIZE)
        target_chunks = torch.tensor(image_indices).split(_CHUNK_SIZE)
        rank_chunks = []
        for embeddings, targets in zip(embedding_chunks, target_chunks, strict=True):
            similarities = embeddings @ self.images.T
            rank_chunks.append((similarities > similarities.gather(1, targets[:, None])).sum(1))
        ranks = torch.cat(rank_chunks)
        return {f"own_image_{cutoff}": float((ranks < cutoff).double().mean()) for cutoff in _RECALL_CUTOFFS}
