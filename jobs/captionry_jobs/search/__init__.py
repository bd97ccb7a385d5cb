"""Hyperparameter search on Ray Tune, from a dataset to the best trial's bundle and a report on all trials."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from captionry.data.dataset import ImageKey
from captionry.pipeline.plan import TrainingPlan
from captionry.recipe import Recipe, load_recipe
from captionry.search.settings import Search, load_search
from captionry.search.space import Space
from captionry.search.state import SearchState
from captionry.storage.cache_keys import compute_cache_key
from captionry.storage.leases import lease_entries
from captionry.storage.paths import PathLike, open_store
from captionry.training.callbacks import MetricsEvent, TrainerCallback, ValidationEvent
from captionry.utils.events import Progress, ignore_event, with_log_forwarding
from captionry.utils.formatting import format_count
from captionry_jobs.outputs.migration import migrate_output_key
from captionry_jobs.outputs.run_directory import SEARCH_STATE_FILE, TRIALS_FILE, RunDirectory
from captionry_jobs.run import Run, open_tensorboard
from captionry_jobs.runtime.cluster import Cluster
from captionry_jobs.runtime.resources import Resources
from captionry_jobs.search.controller import SearchController
from captionry_jobs.search.trial import TrialContext, TrialScorer, validate_objective

logger = logging.getLogger(__name__)

_DEFAULT_MAX_CONCURRENCY = 16  # each trial keeps two processes on the head node


@with_log_forwarding
def tune(
    data: PathLike,
    out: PathLike,
    *,
    search: Search | None = None,
    recipe: Recipe | None = None,
    images: PathLike | None = None,
    store: PathLike | None = None,
    overwrite: bool = False,
    config_files: Sequence[PathLike] = (),
    cluster: Cluster | None = None,
    progress: Progress = ignore_event,
) -> dict[str, Any]:
    """Write the best trial to `out` as `run` would, and return its report. Repeating the call resumes the search.

    `config_files` are those that `search` and `recipe` were read from. Like the other inputs, they are never replaced.
    """
    start_time = time.monotonic()
    search = search or load_search()
    cluster = cluster or Cluster()
    space = Space(search, recipe or load_recipe())
    validate_objective(search.objective, space.recipe)
    # The trials' encoders and stages are unknown until the search runs, so the lease covers all of them.
    with lease_entries(open_store(store), "readings/*", "scratch/*", "features/*", "stages/*") as lease:
        job = Run.prepare(data, images, space.recipe, store, progress, is_search=True)
        space = Space(search, job.recipe)

        def compute_key(column: ImageKey) -> str:
            return compute_cache_key(job.compute_key(column), search.get_key_fields(), search.sign)

        key = migrate_output_key(out, compute_key, job.dataset, job.store)
        with RunDirectory.claim(out, key, overwrite, job.list_inputs(config_files), job.dataset) as directory:
            directory.require_unowned_writable([SEARCH_STATE_FILE, TRIALS_FILE, *job.list_outputs()])
            state = SearchState.resume(directory.find_search_state(), key, search.objective, search.sign)
            state.set_validation_split(list(job.dataset.split("val").iterate_column("captions")))
            with open_tensorboard(directory) as tensorboard, cluster.on_demand() as connect:
                controller = SearchController(space, state, directory, start_time, tensorboard)
                if controller.has_work():
                    _run_trials(job, controller, cluster, connect, progress)
                controller.stop_trial_timer()
                best_trial = state.select_best_trial()
                logger.info(f"Trial {best_trial.number} is selected by validation {search.objective}")
                best_run = Run(space.build_recipe(best_trial.settings), job.dataset, job.store, progress)
                plan, retrievals = best_run.compute(cluster, connect, progress, tensorboard, lease)
            controller.stop_trial_timer()
            return best_run.publish(plan, retrievals, directory, start_time, state.summarize())


def _run_trials(
    job: Run, controller: SearchController, cluster: Cluster, connect: Callable[[], None], progress: Progress
) -> None:
    space = controller.space
    search = space.search
    recipes = [job.recipe.with_overrides(settings, "The search") for settings in space.iterate_grid("encoder.")]
    other_recipes = {recipe.encoder: recipe for recipe in recipes if recipe.encoder != job.recipe.encoder}
    other_jobs = [Run(recipe, job.dataset, job.store, progress) for recipe in other_recipes.values()]
    connect()
    from captionry_jobs.search.tuner import run_tuner

    max_concurrency = int(min(search.concurrent or _DEFAULT_MAX_CONCURRENCY, controller.count_remaining_trials()))
    resources = Resources.from_cluster()
    concurrency, placement = resources.plan_trials(job.recipe.workers or 1, max_concurrency, search.trials_per_gpu)
    feature_indices = {job.recipe.encoder: job.extract(cluster, connect, progress)}
    for other_job in other_jobs:
        other_job.dataset = job.dataset  # without the images that extraction found unusable
        feature_indices[other_job.recipe.encoder] = other_job.extract(cluster, connect, progress)
    _train_shared_phases(job, job.build_plan(feature_indices[job.recipe.encoder]), controller, progress)
    retrieval = None
    if job.retrieval_evaluator and search.objective.startswith("own_image"):
        retrieval = job.retrieval_evaluator.build_trial_scorer(job.dataset, job.store, cluster)
    scorer = TrialScorer(job.dataset, search.objective, retrieval, controller.state.uses_training_frequencies)
    logger.info(f"Running {format_count(concurrency, 'trial')} at a time, each on {placement}")
    run_tuner(controller, TrialContext(space, job.dataset, feature_indices, job.store, placement, scorer), concurrency)


def _train_shared_phases(job: Run, plan: TrainingPlan, controller: SearchController, progress: Progress) -> None:
    """Train the phases that all trials share on the whole cluster, since no trial can start before they finish."""
    from captionry_jobs.runtime.train import train

    phases = [phase for phase in controller.space.list_shared_phases() if not plan.phases[phase].is_done()]
    if phases:
        train(plan, job.plan_workers, progress, _SharedPhaseCallback(plan, controller), phases)


class _SharedPhaseCallback(TrainerCallback):
    """Records the training time of shared phases, and passes each event on to the search's callback."""

    def __init__(self, plan: TrainingPlan, controller: SearchController) -> None:
        self._plan = plan
        self._controller = controller

    def on_metrics(self, event: MetricsEvent) -> None:
        self._controller.callback.on_metrics(event)

    def on_validation(self, event: ValidationEvent) -> None:
        self._controller.record_shared_stage(self._plan.phases[event.phase].key, event.seconds)
        self._controller.callback.on_validation(event)
