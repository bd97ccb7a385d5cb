"""Execution of a plan on one worker. All workers run the same stages in the same order."""

import logging
from collections.abc import Iterable

from captionry.models.base import Decoder
from captionry.models.ensemble import EnsembleDecoder
from captionry.pipeline.context import PhaseContext
from captionry.pipeline.plan import ENSEMBLE, INIT, Prediction, TrainingPlan
from captionry.training.calibration import calibrate_confidence
from captionry.training.callbacks import MetricsEvent, TrainerCallback, ValidationEvent
from captionry.training.distributed import DistributedContext
from captionry.training.objectives.base import Objective
from captionry.training.trainer import Trainer
from captionry.training.validation import decode_split
from captionry.utils.events import Progress, ignore_event

logger = logging.getLogger(__name__)


class StageRunner:
    """Computes the stages of `plan` that are not in the store. Only the main process reports events."""

    def __init__(
        self,
        plan: TrainingPlan,
        dist_context: DistributedContext,
        progress: Progress = ignore_event,
        callback: TrainerCallback | None = None,
    ) -> None:
        self._plan = plan
        self._dist_context = dist_context
        self._progress = progress if dist_context.is_main_process else ignore_event
        self._callback = callback if callback and dist_context.is_main_process else TrainerCallback()
        self._context = PhaseContext(plan, dist_context, self._progress)

    def run(self) -> None:
        """Train every ensemble member, caption the held-out splits, and calibrate the confidence."""
        self.train(self._plan.phases)
        for member_number, member in enumerate(self._plan.other_members, start=2):
            logger.info(f"Member {member_number} of {self._plan.recipe.members}")
            callback = _MemberCallback(member_number, self._callback)
            StageRunner(member, self._dist_context, self._progress, callback).train(member.phases)
        for prediction in self._plan.list_predictions():
            self._run_prediction(prediction)
        self._run_calibration()

    def train(self, phases: Iterable[str]) -> None:
        """Train `phases` of the first member, in the specified order."""
        for phase in phases:
            stage = self._plan.phases[phase]
            if self._context.is_stage_done(stage):
                logger.info(f"The {phase} phase is in the store")
                continue
            objective = self.build_objective(phase)
            # On a small split many epochs tie, and the first of them is the least trained.
            prefer_later_epoch = self._plan.uses_training_frequencies and objective.selection_metric == "CIDEr"
            trainer = Trainer(
                objective,
                stage,
                self._context.training_context,
                self._plan.recipe,
                self._progress,
                self._callback,
                prefer_later_epoch,
            )
            trainer.run()

    def build_objective(self, phase: str) -> Objective:
        """Return the objective of `phase` in its initial state. All earlier phases must be complete."""
        return self._plan.builders[phase].build_objective(self._context)

    def _run_prediction(self, prediction: Prediction) -> None:
        if self._context.is_stage_done(prediction.stage):
            return
        initial_checkpoint = self._plan.text_resources.initial_checkpoint
        if initial_checkpoint and prediction.phase == INIT:
            decoder: Decoder = initial_checkpoint.load_generator().to(self._context.device)
            vocabulary = initial_checkpoint.bundle.vocabulary
            max_length = initial_checkpoint.bundle.recipe.text.max_length
        else:
            decoder = self._load_decoder(prediction.phase)
            vocabulary = self._plan.vocabulary
            max_length = self._plan.recipe.text.max_length
        features = self._plan.splits[prediction.split].features
        task = f"Captioning {prediction.split} ({prediction.phase}, {prediction.decoding.method})"
        token_ids = decode_split(
            decoder, features, prediction.decoding, max_length, self._dist_context, self._progress, task
        )
        self._context.finish_stage(prediction.stage, {"captions": [vocabulary.to_text(row) for row in token_ids]})

    def _run_calibration(self) -> None:
        stage = self._plan.get_confidence_stage()
        if stage is None or self._context.is_stage_done(stage):
            return
        logger.info("Calibrating the confidence on the val split")
        recipe = self._plan.recipe
        decoder = self._load_decoder(self._plan.get_final_prediction().phase)
        val_split = self._plan.splits["val"]
        model, auc = calibrate_confidence(
            decoder, val_split, recipe.decoding, recipe.text.max_length, self._dist_context
        )
        self._context.finish_stage(stage, {"images": len(val_split), "AUC": auc}, model.state_dict())

    def _load_decoder(self, phase: str) -> Decoder:
        if phase != ENSEMBLE:
            return self._plan.load_inference_generator(phase).to(self._context.device)
        members = [(generator, self._plan.vocabulary) for generator in self._plan.load_selected_generators()]
        return EnsembleDecoder(members, lambda features: [features] * len(members)).to(self._context.device)


class _MemberCallback(TrainerCallback):
    """Prefixes the phase of each event, which separates an ensemble member's curves from the first member's."""

    def __init__(self, member_number: int, callback: TrainerCallback) -> None:
        self._prefix = f"member-{member_number}/"
        self._callback = callback

    def on_metrics(self, event: MetricsEvent) -> None:
        self._callback.on_metrics(event._replace(phase=self._prefix + event.phase))

    def on_validation(self, event: ValidationEvent) -> None:
        self._callback.on_validation(event._replace(phase=self._prefix + event.phase))
