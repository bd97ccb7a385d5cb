"""The two forms of a reward term: a class that scores token ids, and a function that scores text."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from captionry.encoders.features import Features
from captionry.text.tokenized import TokenizedCaptions


@dataclass(frozen=True)
class RewardContext:
    """The inputs of a term that are constant during training."""

    references: TokenizedCaptions  # the training captions, in the generator's token ids
    word_references: TokenizedCaptions  # the same captions, in whole-word ids
    max_length: int


@dataclass(frozen=True)
class RewardBatch:
    """The generated captions of one training step."""

    image_indices: np.ndarray  # [images], into the training split
    features: Features
    token_ids: Tensor  # [images, captions, length], in the generator's vocabulary
    word_ids: Tensor  # [images, captions, words], in the vocabulary of `RewardContext.word_references`


class RewardTerm(ABC):
    """A term that scores token ids, which avoids decoding them to text."""

    def __init__(self, context: RewardContext) -> None:
        self.context = context

    @abstractmethod
    def __call__(self, batch: RewardBatch) -> Tensor:
        """Return the score of each caption, [images, captions], on the device of `batch.token_ids`."""


class RewardFunction(Protocol):
    """A term that scores text, like a reward function in TRL."""

    def __call__(self, *, captions: list[str], references: list[list[str]]) -> Sequence[float]:
        """Return one score for each caption. `references[i]` holds the references of the image of `captions[i]`."""
