"""Batches in one global order, which the seed and the epoch determine, sliced by rank."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from captionry.encoders.features import Features
from captionry.features.input_sources import InputSource
from captionry.models.base import BatchMetadata
from captionry.training.corpus import TrainingSplit
from captionry.training.distributed import DistributedContext
from captionry.utils.devices import move_to_device

_EVAL_BATCH_SIZE = 128

# Each value is appended to the seed, which gives three independent random streams.
_SHUFFLE_STREAM = 0
_OBJECTIVE_STREAM = 1
_METADATA_STREAM = 2


@dataclass(frozen=True)
class Batch:
    """The data of one training step.

    An objective draws from `rng` for all `images` and then applies `local_slice`, so that the values do not depend on
    the worker count.
    """

    step: int
    progress_fraction: float  # the completed fraction of the phase at the midpoint of this step
    images: np.ndarray  # the global batch, as indices into the split
    local_slice: slice  # this worker's slice of `images`
    features: Features  # of the local slice
    metadata: BatchMetadata  # of the local slice
    rng: np.random.Generator  # seeded identically on every worker


class BatchSampler:
    """Divides each epoch into batches of nearly equal size, so that no image is dropped and no batch is very small."""

    def __init__(
        self, split: TrainingSplit, batch_size: int, epochs: int, seed: list[int], dist_context: DistributedContext
    ) -> None:
        self.steps_per_epoch = count_steps_per_epoch(len(split), batch_size)
        self.total_steps = self.steps_per_epoch * epochs
        self._split = split
        self._seed = seed
        self._dist_context = dist_context
        self._permutation_epoch = -1
        self._permutation = np.empty(0, np.int64)

    def count_images_before(self, step: int) -> int:
        """Return the number of images in all global batches before `step`."""
        return step * len(self._split) // self.steps_per_epoch

    def iterate_from(self, first_step: int) -> Iterator[Batch]:
        """Yield the batches from `first_step` to the end of the phase. A thread prefetches the next batch."""
        with ThreadPoolExecutor(1) as executor:
            next_future = executor.submit(self._read_batch, first_step)
            for step in range(first_step, self.total_steps):
                future = next_future
                next_future = executor.submit(self._read_batch, step + 1)
                yield future.result()

    def _read_batch(self, step: int) -> Batch:
        epoch, epoch_step = divmod(step, self.steps_per_epoch)
        if epoch != self._permutation_epoch:
            self._permutation_epoch = epoch
            self._permutation = self._create_rng(_SHUFFLE_STREAM, epoch).permutation(len(self._split))
        images = self._permutation[self.count_images_before(epoch_step) : self.count_images_before(epoch_step + 1)]
        images = images[_balance_by_token_count(self._split.captions.count_tokens(images))]
        draws = self._create_rng(_METADATA_STREAM, step).random(len(images), np.float32)

        device = self._dist_context.device
        local_slice = self._dist_context.get_local_slice(len(images))
        return Batch(
            step=step,
            progress_fraction=(step + 0.5) / self.total_steps,
            images=images,
            local_slice=local_slice,
            features=self._split.read_views(images[local_slice], epoch).to(device),
            metadata=BatchMetadata(
                move_to_device(torch.from_numpy(images[local_slice]), device),
                move_to_device(torch.from_numpy(draws[local_slice]), device),
            ),
            rng=self._create_rng(_OBJECTIVE_STREAM, step),
        )

    def _create_rng(self, stream: int, index: int) -> np.random.Generator:
        return np.random.default_rng([*self._seed, stream, index])


def count_steps_per_epoch(image_count: int, batch_size: int) -> int:
    return math.ceil(image_count / batch_size)


def get_min_batch_size(image_count: int, batch_size: int) -> int:
    return image_count // count_steps_per_epoch(image_count, batch_size)


def iterate_eval_batches(
    features: InputSource, dist_context: DistributedContext
) -> Iterator[tuple[np.ndarray, Features]]:
    """Yield the image indices and the features of this worker's slice of a split, in order."""
    local_indices = np.arange(len(features))[dist_context.get_local_slice(len(features))]
    for start in range(0, len(local_indices), _EVAL_BATCH_SIZE):
        image_indices = local_indices[start : start + _EVAL_BATCH_SIZE]
        yield image_indices, features.read(image_indices).to(dist_context.device)


def _balance_by_token_count(token_counts: np.ndarray) -> np.ndarray:
    """Return a permutation whose halves, quarters and eighths have nearly equal sums of `token_counts`.

    Ordering the sorted images by the low bits of their Gray code balances the load over 2, 4 or 8 ranks.
    """
    indices = np.arange(len(token_counts))
    gray_codes = indices ^ (indices >> 1)
    gray_order = np.lexsort([(gray_codes >> bit) & 1 for bit in (2, 1, 0)])
    return np.argsort(token_counts, stable=True)[gray_order]
