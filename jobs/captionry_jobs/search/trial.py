"""One trial: training its recipe on Ray Train, and scoring each validation."""

import shutil
from dataclasses import dataclass
from typing import Protocol

from captionry.config.sections import EncoderSettings
from captionry.data import Dataset
from captionry.features.store import FeatureIndex
from captionry.metrics.coco import compute_all_scores
from captionry.metrics.evaluator import CaptionEvaluator, Retrieve, TrainingCaptions
from captionry.metrics.frequencies import sample_training_references
from captionry.pipeline.plan import TrainingPlan, get_best_metrics, get_enabled_phases, get_max_workers
from captionry.pipeline.text_resources import TextResources
from captionry.recipe import Recipe
from captionry.search.space import Space
from captionry.search.state import Trial
from captionry.storage.paths import Location
from captionry.training.callbacks import MetricsEvent, TrainerCallback, ValidationEvent
from captionry.utils.errors import CaptionryError, DivergedError
from captionry.utils.events import Event, LogEvent, forward_logs
from captionry_jobs.runtime.resources import Placement


def validate_objective(objective: str, recipe: Recipe) -> None:
    """Raise `CaptionryError` if trials of `recipe` cannot compute `objective`."""
    if objective == "METEOR" and not shutil.which("java"):
        raise CaptionryError("The objective METEOR needs Java. Install it, or choose another objective.")
    if objective.startswith("own_image") and not recipe.evaluation.retrieval:
        raise CaptionryError(f"The objective {objective} needs --set evaluation.retrieval=true.")


class TrialScorer:
    """Computes a report's metrics for validation captions. A slow metric is computed only if it is the objective."""

    def __init__(
        self, dataset: Dataset, objective: str, retrieve: Retrieve | None, use_training_frequencies: bool = False
    ) -> None:
        training = dataset.split("train")
        validation = dataset.split("val")
        training_references = sample_training_references(training, validation) if use_training_frequencies else None
        self._evaluator = CaptionEvaluator(validation, TrainingCaptions(training), retrieve, training_references)
        self.objective = objective

    def __call__(self, captions: list[str], trainer_metrics: dict[str, float]) -> dict[str, float]:
        scores = compute_all_scores(self._evaluator.compute_statistics(captions), meteor=self.objective == "METEOR")
        other_metrics = {name: value for name, value in trainer_metrics.items() if name not in scores}
        return scores | other_metrics | self._evaluator.compute_caption_metrics(captions)


@dataclass(frozen=True)
class TrialContext:
    """The read-only inputs that all trials of a search share."""

    space: Space
    dataset: Dataset
    feature_indices: dict[EncoderSettings, FeatureIndex]
    store: Location
    placement: Placement
    scorer: TrialScorer


class TrialSession(Protocol):
    """A running trial's connection to the search."""

    def lock_stages(self, plan: TrainingPlan) -> None:
        """Block until no other trial is training an unfinished stage of `plan`."""

    def report_trial(self, trial: Trial) -> None:
        """Send the trial's record to the driver, which may then stop the trial."""

    def report_metrics(self, event: MetricsEvent) -> None:
        """Send metrics to the driver's `TrainerCallback`."""

    def report_log(self, text: str) -> None:
        """Send a message to the driver's log."""

    def raise_if_cancelled(self) -> None:
        """Raise `CancelledError` if the driver has stopped the trial."""


def run_trial(context: TrialContext, trial: Trial, session: TrialSession) -> None:
    """Train `trial` to completion, and record its outcome in it."""
    try:
        recipe = context.space.build_recipe(trial.settings)
        get_max_workers(recipe, len(context.dataset.split("train")))
        text_resources = TextResources.build(recipe, context.dataset)
    except CaptionryError as error:
        trial.state = "invalid"
        trial.error = str(error)
        return
    try:
        feature_index = context.feature_indices[recipe.encoder]
        plan = TrainingPlan(recipe, context.dataset, text_resources, feature_index, context.store)
        session.lock_stages(plan)
        _train_pending_phases(context, plan, trial, session)
        stage = plan.phases[plan.get_selected_phase()]
        trial.figures = context.scorer(stage.read_captions(), get_best_metrics(stage))
        trial.state = "finished"
    except (CaptionryError, OSError) as error:
        trial.state = "diverged" if isinstance(error, DivergedError) else "failed"
        trial.error = str(error)


def _train_pending_phases(context: TrialContext, plan: TrainingPlan, trial: Trial, session: TrialSession) -> None:
    from captionry_jobs.runtime.train import train

    phases = [phase for phase, stage in plan.phases.items() if not stage.is_done()]
    if not phases:
        return

    def forward_warning(event: Event) -> None:
        if isinstance(event, LogEvent) and event.is_warning:
            session.raise_if_cancelled()
            session.report_log(f"Trial {trial.number}: {event.text}")

    def check_cancellation(event: Event) -> None:
        """A search shows no progress bars, but progress events are frequent enough to stop the workers promptly."""
        session.raise_if_cancelled()

    callback = _TrialCallback(context, plan, trial, session, last_phase=phases[-1])
    with forward_logs(forward_warning):
        train(plan, lambda: context.placement, check_cancellation, callback, phases)


class _TrialCallback(TrainerCallback):
    """Scores each validation, adds it to the trial's record, and reports that record."""

    def __init__(
        self, context: TrialContext, plan: TrainingPlan, trial: Trial, session: TrialSession, last_phase: str
    ) -> None:
        self._scorer = context.scorer
        self._plan = plan
        self._trial = trial
        self._session = session
        self._last_phase = last_phase
        self._last_epoch = get_enabled_phases(plan.recipe)[last_phase].epochs
        self._epoch_offsets = context.space.compute_epoch_offsets(plan.recipe)
        self._scored_captions: list[str] = []

    def on_metrics(self, event: MetricsEvent) -> None:
        self._session.raise_if_cancelled()
        self._session.report_metrics(event._replace(phase=f"trial-{self._trial.number}/{event.phase}"))

    def on_validation(self, event: ValidationEvent) -> None:
        trial = self._trial
        trial.trained[self._plan.phases[event.phase].key] = event.seconds
        if event.captions:
            if event.captions != self._scored_captions:
                trial.figures = self._scorer(event.captions, event.metrics)
                self._scored_captions = event.captions
            value = trial.figures.get(self._scorer.objective)
            if value is not None:
                trial.curve.append((self._epoch_offsets[event.phase] + event.epoch, value))
        # After its last step, the trial is reported as finished instead, since stopping it would save nothing.
        if event.phase != self._last_phase or event.epoch < self._last_epoch:
            self._session.report_trial(trial)
