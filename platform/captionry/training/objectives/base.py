"""The interface between the trainer and a training phase.

A training step has three parts. `prepare_batch` does the host work: sampling, rollouts and rewards. `compute_loss` maps
the resulting tensors to a loss. `optimize` runs the backward pass and the optimizer step.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from captionry.config.sections import PhaseSettings
from captionry.training.corpus import TrainingSplit
from captionry.training.distributed import DistributedContext
from captionry.training.optimizer import ScheduledOptimizer
from captionry.training.sampler import Batch


@dataclass(frozen=True)
class TrainingContext:
    """The data, device and precision that all phases share on one worker."""

    train: TrainingSplit
    val: TrainingSplit
    max_length: int
    dist_context: DistributedContext
    dtype: torch.dtype

    def autocast(self) -> torch.autocast:
        """Return an autocast context for `dtype`.

        One context must not span both a `no_grad` pass and a pass with gradients, because the second pass would reuse
        the detached weights that autocast cached during the first.
        """
        return torch.autocast(self.dist_context.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)


class LossOutput(NamedTuple):
    """One worker's scalar contributions. Their sums over all workers are the values for the global batch."""

    loss: Tensor
    metrics: dict[str, Tensor]


class ValidationResult(NamedTuple):
    """The result for the whole validation split, which is identical on every worker."""

    metrics: dict[str, float]
    captions: Sequence[str] = ()  # decoded with the recipe's settings


class Objective[Inputs](ABC):
    """The loss and the validation of one phase. `Inputs` is what `prepare_batch` passes to `compute_loss`."""

    phase: ClassVar[str]  # also seeds the phase's random number generators
    title: ClassVar[str]
    selection_metric: ClassVar[str]  # the validation metric whose maximum selects the best epoch
    uses_dropout: ClassVar[bool] = True  # whether `optimize` puts `model` in training mode or in eval mode

    settings: PhaseSettings
    model: nn.Module  # its best weights are the result of the phase
    optimizers: list[ScheduledOptimizer]  # all are checkpointed; the first one updates `model`

    @abstractmethod
    def prepare_batch(self, batch: Batch) -> Inputs:
        """Return this worker's loss inputs on its device. Every random draw must come from `batch.rng`."""

    @abstractmethod
    def compute_loss(self, inputs: Inputs) -> LossOutput:
        """Return the loss and the metrics, without updating a parameter, using NumPy or sampling on the host."""

    @abstractmethod
    def validate(self) -> ValidationResult:
        """Evaluate the model on the validation split. All workers must call this method."""

    def optimize(self, inputs: Inputs, progress_fraction: float) -> dict[str, Tensor]:
        """Run the forward pass, the backward pass and the optimizer step, and return this worker's metrics."""
        self.model.train(self.uses_dropout)
        output = self.compute_loss(inputs)
        optimizer = self.optimizers[0]
        optimizer.backward(output.loss)
        optimizer.step(progress_fraction)
        return output.metrics
