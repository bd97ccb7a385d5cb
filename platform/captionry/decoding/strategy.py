"""The interface of a decoding strategy, and the eager loop that runs one on a CPU."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from captionry.models.base import Context, Decoder, State
from captionry.models.packed import get_packed_indices

_BATCH_SIZE_MULTIPLE = 4


class DecodeOutput(NamedTuple):
    """Holds the decoded captions of a batch."""

    captions: Tensor  # [images, captions, max_length]
    log_probabilities: Tensor  # [images, captions], without temperature and length penalty

    @classmethod
    def concatenate_captions(cls, outputs: list["DecodeOutput"]) -> "DecodeOutput":
        """Concatenate `outputs` for the same images along the caption axis."""
        captions = torch.cat([output.captions for output in outputs], dim=1)
        log_probabilities = torch.cat([output.log_probabilities for output in outputs], dim=1)
        return cls(captions, log_probabilities)

    def select_captions(self, indices: Tensor) -> "DecodeOutput":
        """Return each image's captions at `indices` [images, count]."""
        captions = self.captions.take_along_dim(indices[..., None], dim=1)
        return DecodeOutput(captions, self.log_probabilities.gather(1, indices))

    def clone(self) -> "DecodeOutput":
        return DecodeOutput(self.captions.clone(), self.log_probabilities.clone())


class DecodeState(NamedTuple):
    """Holds the state of a batch between two steps. Every tensor has one row per image."""

    output: DecodeOutput
    is_done: Tensor  # [images]: whether further steps leave the image's output unchanged
    strategy_state: list[Tensor]
    decoder_state: State

    def select_images(self, indices: Tensor) -> "DecodeState":
        """Return the state of the images at `indices`."""
        return DecodeState(
            output=DecodeOutput(*_select_rows(self.output, indices)),
            is_done=self.is_done[indices],
            strategy_state=_select_rows(self.strategy_state, indices),
            decoder_state=_select_rows(self.decoder_state, indices),
        )


@dataclass(frozen=True)
class DecodingStrategy(ABC):
    """Selects tokens from a decoder's logits.

    Neither method may read a tensor's values or copy from the host, because CUDA graphs cannot capture that.
    """

    max_length: int

    @abstractmethod
    def create_state(self, context: Context, strategy_inputs: list[Tensor]) -> DecodeState:
        """Return the state before the first step. Each tensor of `strategy_inputs` is [images, ...]."""

    @abstractmethod
    def decode_token(self, decoder: Decoder, context: Context, state: DecodeState, position: int) -> DecodeState:
        """Decode the token at `position`, and return the next state. `state` may be modified in-place."""


def decode_eagerly(
    strategy: DecodingStrategy, decoder: Decoder, context: Context, strategy_inputs: list[Tensor]
) -> DecodeOutput:
    """Run `strategy` step by step, and remove finished images from the batch."""
    state = strategy.create_state(context, strategy_inputs)
    output = state.output.clone()
    image_indices = torch.arange(len(state.is_done), device=state.is_done.device)  # the output row of each state row
    for position in range(strategy.max_length):
        state = strategy.decode_token(decoder, context, state, position)
        remaining_rows = get_packed_indices(~state.is_done, _BATCH_SIZE_MULTIPLE)
        if not len(remaining_rows):
            break
        if len(remaining_rows) < len(image_indices):
            _write_rows(output, image_indices, state.output)
            image_indices = image_indices[remaining_rows]
            context = _select_rows(context, remaining_rows)
            state = state.select_images(remaining_rows)
    _write_rows(output, image_indices, state.output)
    return output


def _select_rows(tensors: Iterable[Tensor], indices: Tensor) -> list[Tensor]:
    return [tensor.index_select(0, indices) for tensor in tensors]


def _write_rows(destination: DecodeOutput, indices: Tensor, source: DecodeOutput) -> None:
    destination.captions[indices] = source.captions
    destination.log_probabilities[indices] = source.log_probabilities
