"""The content of `checkpoint.pt`. Its keys are a stored format: `position`, `trained` and `best_figures` included."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from captionry.training.optimizer import ScheduledOptimizer
from captionry.training.stage import Weights


@dataclass
class TrainerState:
    """Everything that resuming needs, except the current weights and the optimizer state."""

    step: int = 0
    seconds: float = 0.0
    since_validation: dict[str, list[float]] = field(default_factory=dict)  # each training metric, one value per step
    history: list[dict[str, Any]] = field(default_factory=list)  # one row per validation
    best_epoch: float = 0
    best_metrics: dict[str, float] = field(default_factory=dict)
    best_captions: list[str] = field(default_factory=list)
    best_weights: Weights = field(default_factory=dict)


def build_checkpoint(state: TrainerState, optimizers: Sequence[ScheduledOptimizer]) -> dict[str, Any]:
    stored_state = dict(vars(state))
    stored_state["best_figures"] = stored_state.pop("best_metrics")
    state_dicts = [(optimizer.model.state_dict(), optimizer.optimizer.state_dict()) for optimizer in optimizers]
    return {"position": stored_state, "trained": state_dicts}


def restore_checkpoint(checkpoint: dict[str, Any], optimizers: Sequence[ScheduledOptimizer]) -> TrainerState:
    """Load `checkpoint` into `optimizers` and their models, and return the trainer's state."""
    for optimizer, (model_state, optimizer_state) in zip(optimizers, checkpoint["trained"], strict=True):
        optimizer.model.load_state_dict(model_state)
        optimizer.optimizer.load_state_dict(optimizer_state)
    state_fields = dict(checkpoint["position"])
    state_fields["best_metrics"] = state_fields.pop("best_figures")
    return TrainerState(**state_fields)
