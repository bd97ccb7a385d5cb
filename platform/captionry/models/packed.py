"""Teacher forcing that skips padding, and computes a prefix only once if several captions of an image share it.

`owners` [images, captions, length] describes the packing. A position's owner is the index of the caption that computes
it: the caption itself, or an earlier caption of the same image with identical inputs up to there. Padding has owner -1.
"""

from abc import abstractmethod

import torch
from torch import Tensor

from captionry.models.base import Context, Generator, mask_special_tokens_
from captionry.text.vocabulary import PAD

_PADDING_OWNER = -1
_ROW_MULTIPLE = 64
_CPU_SOFTMAX_CHUNK_ROWS = 128  # keeps the float32 copies in the CPU cache


class PackedGenerator(Generator):
    """A generator whose `compute_log_probs` is one packed, parallel `forward` pass."""

    @abstractmethod
    def forward(self, context: Context, inputs: Tensor, owners: Tensor) -> tuple[Tensor, Tensor]:
        """Return next-token logits [rows, vocabulary], and each row's index [rows] into the flattened `inputs`.

        `inputs` and `owners` are [images, captions, length]. Each position in `get_owned_mask(owners)` must have
        exactly one row. Rows for other positions are allowed, and are ignored.
        """

    def _sum_target_log_probs(self, context: Context, inputs: Tensor, targets: Tensor, as_decoded: bool) -> Tensor:
        owners = self._assign_owners(inputs, targets != PAD)
        logits, flat_indices = self(context, inputs, owners)

        image_count, caption_count, length = targets.shape
        image_indices = flat_indices // (caption_count * length)
        caption_indices = flat_indices // length % caption_count
        positions = flat_indices % length
        # A row can belong to several captions, so it is scored against the targets of all: [rows, captions].
        log_probs = _gather_log_probs(logits, targets[image_indices, :, positions], positions, as_decoded)
        is_owner = owners[image_indices, :, positions] == caption_indices[:, None]
        log_probs = torch.where(is_owner, log_probs, 0)
        return log_probs.new_zeros(image_count, caption_count).index_add(0, image_indices, log_probs)

    def _assign_owners(self, inputs: Tensor, is_token: Tensor) -> Tensor:
        """Return `owners`. Prefixes are shared only in evaluation mode, as dropout makes each caption's differ."""
        if self.training:
            return torch.where(is_token, _get_caption_indices(inputs), _PADDING_OWNER)
        # [images, captions, candidate owners, length]
        has_same_prefix = (inputs[:, :, None] == inputs[:, None]).cummin(-1).values & is_token[:, None]
        return torch.where(is_token, has_same_prefix.max(2).indices, _PADDING_OWNER)


def get_owned_mask(owners: Tensor) -> Tensor:
    """Return a mask [images, captions, length] of the positions whose owner is the caption that contains them."""
    return owners == _get_caption_indices(owners)


def get_packed_indices(mask: Tensor, multiple: int = _ROW_MULTIPLE) -> Tensor:
    """Return the indices of the True entries along the last axis of `mask`, in order.

    Indices of False entries pad the count to a multiple of `multiple`: few distinct shapes keep kernel caches small.
    """
    true_count = int(mask.sum(-1).max())
    padded_count = (true_count + multiple - 1) // multiple * multiple
    return torch.argsort(~mask, stable=True)[..., :padded_count]


def _gather_log_probs(logits: Tensor, targets: Tensor, positions: Tensor, as_decoded: bool) -> Tensor:
    """Return the float32 log-probabilities of `targets` [rows, captions] under `logits` [rows, vocabulary]."""
    chunk_rows = _CPU_SOFTMAX_CHUNK_ROWS if logits.is_cpu else len(logits)
    chunks = zip(logits.split(chunk_rows), targets.split(chunk_rows), positions.split(chunk_rows), strict=True)
    log_probs = []
    for chunk_logits, chunk_targets, chunk_positions in chunks:
        float_logits = chunk_logits.to(torch.float32, copy=as_decoded)
        if as_decoded:
            with torch.no_grad():  # a token with probability 0 has gradient 0, so autograd need not record the mask
                mask_special_tokens_(float_logits, is_first=chunk_positions == 0)
        log_probs.append(float_logits.log_softmax(-1).gather(1, chunk_targets))
    return torch.cat(log_probs)


def _get_caption_indices(captions: Tensor) -> Tensor:
    """Return each caption's index, [captions, 1], which broadcasts against [images, captions, length]."""
    return torch.arange(captions.shape[1], device=captions.device)[:, None]
