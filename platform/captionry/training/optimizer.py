"""The backward pass and the optimizer step, which apply an identical update on every worker."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from captionry.config.sections import Optimizer, PhaseSettings
from captionry.models.layers import FeatureModel
from captionry.training.distributed import DistributedContext
from captionry.training.gradients import GradientReducer

_DECOUPLED_DECAY_KEY = "shrinkage"  # stored in checkpoints, in the optimizer's parameter groups


class _DecoupledRmsProp(torch.optim.RMSprop):
    """RMSprop with decoupled weight decay, as in AdamW. PyTorch's RMSprop adds the decay to the gradient."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        decoupled_groups = [
            {"params": group["params"], _DECOUPLED_DECAY_KEY: group["weight_decay"]} for group in groups
        ]
        super().__init__(decoupled_groups, alpha=0.9, foreach=True)
        self.register_step_pre_hook(self._apply_weight_decay)

    @torch.no_grad()
    def _apply_weight_decay(self, *_: Any) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter *= 1 - group["lr"] * group[_DECOUPLED_DECAY_KEY]


_OPTIMIZERS: dict[Optimizer, Callable[[list[dict[str, Any]]], torch.optim.Optimizer]] = {
    "adam": partial(torch.optim.AdamW, betas=(0.9, 0.98), fused=True),
    "nadam": partial(torch.optim.NAdam, betas=(0.9, 0.98), decoupled_weight_decay=True, foreach=True),
    "rmsprop": _DecoupledRmsProp,
    "sgd": partial(torch.optim.SGD, momentum=0.9, foreach=True),
}


class ScheduledOptimizer:
    """An optimizer with gradient all-reduce, gradient clipping, linear warm-up and linear decay to zero."""

    def __init__(
        self,
        model: FeatureModel,
        settings: PhaseSettings,
        dist_context: DistributedContext,
        optimizer: Optimizer = "adam",
    ) -> None:
        self.model = model
        self.gradient_norm = torch.zeros((), device=dist_context.device)  # of the last step, before clipping
        self._settings = settings
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._frozen_rows = [
            (model.get_parameter(name), rows.to(dist_context.device)) for name, rows in model.frozen_rows.items()
        ]
        self.optimizer = _OPTIMIZERS[optimizer](self._build_parameter_groups())
        self._gradient_reducer = None
        if dist_context.world_size > 1:
            self._gradient_reducer = GradientReducer(self._parameters, dist_context)

    def backward(self, loss: Tensor) -> None:
        """Replace the gradients with those of `loss`, which is this worker's part of the global batch's loss."""
        self.optimizer.zero_grad()
        loss.backward()

    def step(self, progress_fraction: float) -> None:
        """Sum the gradients over all workers, clip them, and apply them with the scheduled learning rate."""
        if self._gradient_reducer:
            self._gradient_reducer.all_reduce()
        for parameter, rows in self._frozen_rows:
            assert parameter.grad is not None
            parameter.grad.index_fill_(0, rows, 0)
        self.gradient_norm = nn.utils.clip_grad_norm_(self._parameters, self._settings.max_grad_norm, foreach=True)
        learning_rate = self._compute_learning_rate(progress_fraction)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()

    def _compute_learning_rate(self, progress_fraction: float) -> float:
        warmup_fraction = self._settings.warmup
        warmup_factor = progress_fraction / warmup_fraction if warmup_fraction else math.inf
        decay_factor = (1 - progress_fraction) / (1 - warmup_fraction)
        return self._settings.learning_rate * min(warmup_factor, decay_factor)

    def _build_parameter_groups(self) -> list[dict[str, Any]]:
        """Apply weight decay only to matrices without frozen rows. Checkpoints depend on the order of parameters."""
        frozen_parameter_ids = {id(parameter) for parameter, _ in self._frozen_rows}
        with_decay = []
        without_decay = []
        for parameter in self._parameters:
            if parameter.ndim > 1 and id(parameter) not in frozen_parameter_ids:
                with_decay.append(parameter)
            else:
                without_decay.append(parameter)
        return [
            {"params": with_decay, "weight_decay": self._settings.weight_decay},
            {"params": without_decay, "weight_decay": 0.0},
        ]
