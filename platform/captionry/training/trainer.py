"""The training loop of every phase: optimization, validation, selection of the best weights, and exact resume.

The seed and the step number determine all random values of a step, so a checkpoint needs no RNG state.
"""

import logging
import math
import statistics
import time
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captionry.recipe import Recipe
from captionry.training.callbacks import MetricsEvent, TrainerCallback, ValidationEvent
from captionry.training.checkpoint import TrainerState, build_checkpoint, restore_checkpoint
from captionry.training.objectives.base import Objective, TrainingContext
from captionry.training.sampler import Batch, BatchSampler
from captionry.training.stage import Stage
from captionry.utils.errors import DivergedError
from captionry.utils.events import Progress, ProgressEvent

logger = logging.getLogger(__name__)

_METRICS_INTERVAL_STEPS = 10
_PROGRESS_INTERVAL_SECONDS = 0.5


class Trainer:
    def __init__(
        self,
        objective: Objective[Any],
        stage: Stage,
        training_context: TrainingContext,
        recipe: Recipe,
        progress: Progress,
        callback: TrainerCallback,
        prefer_later_epoch: bool = False,
    ) -> None:
        """Load the checkpoint of `stage` into `objective`, if there is one.

        If several validations tie for the best score, `prefer_later_epoch` selects the last instead of the first.
        """
        self._objective = objective
        self._stage = stage
        self._dist_context = training_context.dist_context
        self._progress = progress
        self._callback = callback
        self._prefer_later_epoch = prefer_later_epoch
        self._seed = [recipe.seed, zlib.crc32(objective.phase.encode())]
        settings = objective.settings
        self._sampler = BatchSampler(
            training_context.train, settings.batch_size, settings.epochs, self._seed, self._dist_context
        )
        self._checkpoint_interval_seconds = recipe.checkpoint_seconds
        self._validation_interval_steps = recipe.validation.every_steps or self._sampler.steps_per_epoch
        self._state = self._load_state()
        self._last_checkpoint_time = time.monotonic()
        self._last_progress_time = time.monotonic()

    def run(self) -> None:
        """Train to the last step, then write the best weights and the validation history to the stage."""
        state = self._state
        self._report_progress({})
        for batch in self._sampler.iterate_from(state.step):
            metrics = self._train_step(batch)
            should_validate = (
                state.step % self._validation_interval_steps == 0 or state.step == self._sampler.total_steps
            )
            if should_validate:
                self._validate()
            elif time.monotonic() - self._last_checkpoint_time >= self._checkpoint_interval_seconds:
                self._save_checkpoint()
            if should_validate or state.step % _METRICS_INTERVAL_STEPS == 0:
                self._report_metrics("train", metrics)
            if should_validate or time.monotonic() - self._last_progress_time >= _PROGRESS_INTERVAL_SECONDS:
                self._report_progress(metrics)
        if self._dist_context.is_main_process:
            result = {"best_epoch": state.best_epoch, "seconds": state.seconds, "history": state.history}
            self._stage.finish(result, state.best_weights, state.best_captions)
        self._dist_context.barrier()

    def _train_step(self, batch: Batch) -> dict[str, float]:
        """Optimize on `batch`, and return the metrics of the global batch."""
        dropout_seed = np.random.SeedSequence([*self._seed, batch.step, self._dist_context.rank])
        torch.manual_seed(int(dropout_seed.generate_state(1)[0]))
        inputs = self._objective.prepare_batch(batch)
        metrics = self._reduce_metrics(self._objective.optimize(inputs, batch.progress_fraction))
        self._state.step += 1
        for name, value in metrics.items():
            self._state.since_validation.setdefault(name, []).append(value)
        return metrics

    def _reduce_metrics(self, local_metrics: dict[str, Tensor]) -> dict[str, float]:
        """Sum the metrics over all workers. Raise `DivergedError` if a metric or a gradient norm is not finite.

        A NaN gradient corrupts the weights even if the loss is finite, so it must be detected before a checkpoint.
        """
        objective = self._objective
        gradient_norm = torch.stack([optimizer.gradient_norm for optimizer in objective.optimizers]).sum()
        local_metrics = local_metrics | {"gradient": gradient_norm}
        values = torch.stack([value.detach() for value in local_metrics.values()])
        self._dist_context.all_reduce_sum(values)
        metrics = dict(zip(local_metrics, values.tolist(), strict=True))
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise DivergedError(
                    f"{objective.title} diverged: its {name} is {value} at step {self._state.step + 1}. "
                    f"Lower {objective.phase}.learning_rate. Finished phases are kept."
                )
        del metrics["gradient"]
        return metrics

    def _validate(self) -> None:
        """Validate, update the best weights and the history, save a checkpoint, and notify the callback."""
        objective = self._objective
        state = self._state
        epoch = self._get_epoch()
        train_metrics = {name: statistics.fmean(values) for name, values in state.since_validation.items()}
        val_metrics, captions = objective.validate()
        if self._is_new_best(val_metrics):
            state.best_epoch = epoch
            state.best_metrics = val_metrics
            state.best_captions = list(captions)
            state.best_weights = {name: tensor.cpu().clone() for name, tensor in objective.model.state_dict().items()}
        state.history.append({"epoch": epoch, "step": state.step, "train": train_metrics, "val": val_metrics})
        state.since_validation = {}
        self._save_checkpoint()

        self._report_metrics("val", val_metrics)
        summary = ", ".join(f"{name} {100 * value:.1f}" for name, value in val_metrics.items())
        logger.info(f"{objective.title} epoch {epoch:.4g}/{objective.settings.epochs}, validation x100: {summary}")
        event = ValidationEvent(objective.phase, epoch, state.seconds, state.best_metrics, state.best_captions)
        self._callback.on_validation(event)

    def _get_epoch(self) -> float:
        """Return the number of completed epochs. It is an `int` at an epoch boundary, and is stored as one."""
        epoch, epoch_step = divmod(self._state.step, self._sampler.steps_per_epoch)
        return self._state.step / self._sampler.steps_per_epoch if epoch_step else epoch

    def _is_new_best(self, val_metrics: dict[str, float]) -> bool:
        if not self._state.history:
            return True
        score = val_metrics[self._objective.selection_metric]
        best_score = self._state.best_metrics[self._objective.selection_metric]
        return score >= best_score if self._prefer_later_epoch else score > best_score

    def _report_metrics(self, prefix: str, metrics: dict[str, float]) -> None:
        values = {f"{prefix}/{name}": value for name, value in metrics.items()}
        self._callback.on_metrics(MetricsEvent(self._objective.phase, self._state.step, values))

    def _report_progress(self, metrics: dict[str, float]) -> None:
        self._last_progress_time = time.monotonic()
        completed_images = self._sampler.count_images_before(self._state.step)
        total_images = self._sampler.count_images_before(self._sampler.total_steps)
        detail = ", ".join(f"{name} {value:.2f}" for name, value in metrics.items())
        self._progress(ProgressEvent(self._objective.title, completed_images, total_images, detail=detail))

    def _save_checkpoint(self) -> None:
        """Save a checkpoint on the main process only, because every worker has the same weights."""
        now = time.monotonic()
        self._state.seconds += now - self._last_checkpoint_time
        self._last_checkpoint_time = now
        if self._dist_context.is_main_process:
            self._stage.save_checkpoint(build_checkpoint(self._state, self._objective.optimizers))

    def _load_state(self) -> TrainerState:
        checkpoint = self._stage.load_checkpoint(self._dist_context)
        if checkpoint is None:
            return TrainerState()
        state = restore_checkpoint(checkpoint, self._objective.optimizers)
        logger.info(f"Resuming {self._objective.title} at step {state.step:,} of {self._sampler.total_steps:,}")
        return state
