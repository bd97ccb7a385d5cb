"""The trainer's callback interface. Events are plain values, so they can be serialized and sent to the driver."""

from collections.abc import Callable
from typing import NamedTuple


class MetricsEvent(NamedTuple):
    phase: str
    step: int
    values: dict[str, float]  # keyed by "train/NAME" or "val/NAME"


class ValidationEvent(NamedTuple):
    """A phase has been validated and checkpointed. `metrics` and `captions` are those of its best validation so far."""

    phase: str
    epoch: float
    seconds: float  # the phase's elapsed training time
    metrics: dict[str, float]
    captions: list[str]  # empty unless the phase trains a generator


class TrainerCallback:
    """Called on the main process. The methods do nothing by default. An exception from one stops training."""

    def on_metrics(self, event: MetricsEvent) -> None:
        """Called every few steps, and after each validation."""

    def on_validation(self, event: ValidationEvent) -> None:
        """Called after each validation, once its checkpoint is written."""


class ForwardingCallback(TrainerCallback):
    """Passes both kinds of event to one function."""

    def __init__(self, send: Callable[[MetricsEvent | ValidationEvent], object]) -> None:
        self._send = send

    def on_metrics(self, event: MetricsEvent) -> None:
        self._send(event)

    def on_validation(self, event: ValidationEvent) -> None:
        self._send(event)
