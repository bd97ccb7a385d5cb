"""Retrieves guidance captions (Mun, Cho and Han 2017): the consensus captions of the nearest training images.

The index is part of the state dict, so it is stored with the weights. Consensus is measured by CIDEr, which needs the
captions; hashed or renumbered n-grams would not hide them, since the vocabulary and word frequencies decode those. An
index without captions (`remove_captions`) ranks by the neighbours' votes instead.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from captionry.encoders.features import Features, FeatureShape
from captionry.models.cpu_kernels import Dropout, Linear
from captionry.models.layers import FeatureModel
from captionry.models.text_guided.ranking import NO_CAPTION_ID, ConsensusRanker, VoteRanker
from captionry.utils.errors import CaptionryError

MAX_INDEXED_CAPTIONS_PER_IMAGE = 5

# Relative distance between signatures. Re-encoding an image changes it by a few percent; another image, by about 100%.
_MAX_DUPLICATE_DISTANCE = 0.2
_SIGNATURE_WIDTH = 256
_BUFFER_NAMES = ("keys", "sketches", "captions", "sentences", "known")


class AttributeHead(FeatureModel):
    """Predicts, for each frequent content word, whether an image's captions contain it."""

    def __init__(self, shape: FeatureShape, attributes: int, dropout: float) -> None:
        super().__init__(shape)
        self.dropout = Dropout(dropout)
        self.output = Linear(shape.pooled, attributes)
        nn.init.zeros_(self.output.weight)
        nn.init.constant_(self.output.bias, -4.0)  # a low prior, since a typical word describes few images

    def forward(self, features: Features) -> Tensor:
        """Return the logits [images, attributes]."""
        return self.output(self.dropout(self.standardize(features.pooled, "pooled")))


class GuidanceIndex(nn.Module):
    """A nearest-neighbour index of the training images. A caption id is an index into the flattened `captions`."""

    # These attribute names are keys of the stored weights.
    keys: Tensor  # [training images, attributes]: attribute probabilities, scaled to unit norm
    sketches: Tensor  # [training images, signature width]: image signatures, which detect duplicates
    captions: Tensor  # [training images, captions, length]: token ids without END; empty after `remove_captions`
    sentences: Tensor  # [training images * captions, sentence_width]: sentence vectors
    known: Tensor  # [training images, guidance_count]: the ids of each image's precomputed guidance captions

    def __init__(
        self, shape: FeatureShape, attribute_count: int, neighbour_count: int, consensus_size: int, guidance_count: int
    ) -> None:
        super().__init__()
        self._neighbour_count = neighbour_count
        self._consensus_size = consensus_size
        self._guidance_count = guidance_count
        self.head = AttributeHead(shape, attribute_count, dropout=0).requires_grad_(False)
        for name in _BUFFER_NAMES:
            self.register_buffer(name, torch.empty(0))
        self.register_load_state_dict_pre_hook(_resize_buffers)

    @property
    def has_captions(self) -> bool:
        return self.captions.numel() > 0

    def remove_captions(self) -> None:
        """Remove the token ids, and zero the sentence vectors that no vote can select. Reranking then fails."""
        is_kept = torch.isin(torch.arange(len(self.sentences), device=self.known.device), self.known)
        is_kept = is_kept.view(len(self.keys), -1)
        is_kept[:, 0] |= ~is_kept.any(dim=1)  # one caption per image, for a pool that gets no vote
        sentences = self.sentences.masked_fill(~is_kept.view(-1, 1), 0)
        self.load_state_dict(self.state_dict() | {"captions": torch.empty(0), "sentences": sentences})

    def require_captions(self) -> None:
        """Raise `CaptionryError` if the captions were removed."""
        if not self.has_captions:
            raise CaptionryError(
                "Reranking needs the training captions, and this model was saved without them. Repeat its `run` "
                "command with `--set decoding.rerank=true` and another --out; the trained phases in the store are "
                "reused. Anyone who has that model can read its training captions."
            )

    @torch.no_grad()
    def compute_descriptors(self, features: Features) -> tuple[Tensor, Tensor]:
        """Return the keys [images, attributes], and the signatures, which subsample the standardized pooled vector."""
        with torch.autocast(features.pooled.device.type, enabled=False):
            keys = functional.normalize(self.head(features).sigmoid())
        pooled = self.head.standardize(features.pooled, "pooled")
        stride = max(1, pooled.shape[1] // _SIGNATURE_WIDTH)
        return keys, pooled[:, ::stride].contiguous()

    def find_neighbours(self, features: Features) -> list[tuple[int, ...]]:
        """Return the sorted indices of each image's nearest training images, excluding itself and its duplicates."""
        keys, signatures = self.compute_descriptors(features)
        with torch.autocast(keys.device.type, enabled=False):
            distances = torch.cdist(signatures, self.sketches.float())
            is_duplicate = distances <= _MAX_DUPLICATE_DISTANCE * signatures.norm(dim=1, keepdim=True) + 1e-3
            similarities = (keys @ self.keys.float().T).masked_fill(is_duplicate, -torch.inf)
        top_similarities, top_indices = similarities.topk(min(self._neighbour_count, len(self.keys)))
        rows = top_indices.masked_fill(top_similarities.isinf(), -1).tolist()
        return [tuple(sorted(index for index in row if index >= 0)) for row in rows]

    def select_guidance(self, neighbours: list[tuple[int, ...]]) -> Tensor:
        """Return the ids [images, guidance_count] of the top-ranked captions of `neighbours`, in rank order."""
        ranker = self._consensus_ranker if self.has_captions else self._vote_ranker
        caption_ids = np.stack([ranker.rank_captions(image_indices) for image_indices in neighbours])
        return torch.from_numpy(caption_ids).to(self.keys.device)

    def compute_consensus(self, neighbours: list[tuple[int, ...]], captions: Tensor) -> Tensor:
        """Return the consensus [images, captions] of `captions` [images, captions, length], which have no END."""
        self.require_captions()
        scores = [
            self._consensus_ranker.compute_consensus(image_indices, image_captions)
            for image_indices, image_captions in zip(neighbours, captions.cpu().numpy(), strict=True)
        ]
        return torch.from_numpy(np.stack(scores)).to(captions.device)

    def get_sentence_vectors(self, caption_ids: Tensor) -> Tensor:
        """Return the vectors [images, sentence_width] of `caption_ids` [images]. `NO_CAPTION_ID` maps to zeros."""
        return self.sentences[caption_ids].float() * (caption_ids != NO_CAPTION_ID)[:, None]

    @functools.cached_property
    def _consensus_ranker(self) -> ConsensusRanker:
        return ConsensusRanker(self.captions.cpu(), self._consensus_size, guidance_count=self._guidance_count)

    @functools.cached_property
    def _vote_ranker(self) -> VoteRanker:
        has_vector = self.sentences.any(dim=1)
        return VoteRanker(self.known.cpu().numpy(), has_vector.cpu().numpy(), guidance_count=self._guidance_count)


def _resize_buffers(index: GuidanceIndex, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Resize the buffers of `index` to match `state_dict`, and invalidate its cached rankers."""
    vars(index).pop("_consensus_ranker", None)
    vars(index).pop("_vote_ranker", None)
    for name in _BUFFER_NAMES:
        if prefix + name in state_dict:
            setattr(index, name, torch.empty_like(state_dict[prefix + name], device=index.keys.device))
