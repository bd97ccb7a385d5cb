"""Running trials concurrently on Ray Tune. A promoted or resumed trial is a new trial to Tune."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from captionry.search.space import Settings
from captionry.storage.scratch import create_scratch_directory
from captionry.utils.errors import CaptionryError
from captionry_jobs.runtime.overrides import override_environment
from captionry_jobs.runtime.ray_internals import HEAD_NODE_RESOURCE
from captionry_jobs.search.controller import SearchController
from captionry_jobs.search.coordinator import TrialCoordinator
from captionry_jobs.search.trainable import UPDATE_KEY, Trainable, TrialUpdate
from captionry_jobs.search.trial import TrialContext

logger = logging.getLogger(__name__)

_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # they would duplicate search.json and the TensorBoard logs
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # with it, `fit` would return normally after Ctrl-C
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # results before the first validation have no objective
}


def run_tuner(controller: SearchController, context: TrialContext, concurrency: int) -> tune.ResultGrid:
    """Run trials until the search's budget is spent. Ray must be connected."""
    search = controller.space.search
    controller.state.concurrent = concurrency
    # On the head node, a trial outlives the loss of its workers' nodes.
    head_resources = {HEAD_NODE_RESOURCE: 0.001}
    coordinator = ray.remote(TrialCoordinator).options(num_cpus=0, resources=head_resources).remote()
    trainable = tune.with_parameters(Trainable, context=context, coordinator=coordinator)
    adapter = _TuneAdapter(controller, coordinator)
    with override_environment(_TUNE_ENVIRONMENT), create_scratch_directory(context.store) as scratch, _unwrap_errors():
        return tune.Tuner(
            tune.with_resources(trainable, tune.PlacementGroupFactory([head_resources])),
            tune_config=tune.TuneConfig(
                metric=search.objective,
                mode="max" if search.sign > 0 else "min",
                search_alg=_Searcher(adapter),
                scheduler=_Scheduler(adapter),
                num_samples=-1,
                max_concurrent_trials=concurrency,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=scratch.name,
                storage_path=scratch.parent.path,
                storage_filesystem=scratch.filesystem,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                callbacks=[_RemoveUpdateCallback()],
                verbose=0,
            ),
        ).fit()


@contextlib.contextmanager
def _unwrap_errors() -> Iterator[None]:
    """Re-raise a `CaptionryError` from the searcher or the scheduler, such as a full disk, without Tune's wrapper."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, CaptionryError):
            cause = cause.__cause__ or cause.__context__
        raise cause or error from None


class _TuneAdapter:
    """Translates the calls of Tune's searcher and scheduler into calls of the `SearchController`."""

    def __init__(self, controller: SearchController, coordinator: Any) -> None:
        self._controller = controller
        self._coordinator = coordinator
        self._running_trials: dict[str, int] = {}  # trial numbers, by Tune's trial id

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle as a placeholder. Tune pickles its searcher for `Tuner.restore`, which `SearchState` replaces."""
        return object, ()

    def suggest_config(self, tune_id: str) -> Settings | str | None:
        """Return the next trial's hyperparameters. After None, Tune asks again: a running trial may promote another."""
        trial = self._controller.start_next_trial()
        if trial is None:
            return None if self._running_trials else Searcher.FINISHED
        self._running_trials[tune_id] = trial.number
        self._coordinator.assign_trial.remote(tune_id, trial)
        return trial.settings

    def process_update(self, tune_id: str, update: TrialUpdate) -> bool:
        """Record `update`, and return whether the trial continues. The time budget does not apply to trial 0."""
        for text in update.logs:
            logger.info(text)
        for event in update.metrics:
            self._controller.callback.on_metrics(event)
        if update.trial:
            self._controller.record(update.trial)
            if update.trial.state != "unfinished":
                return False
        return self._running_trials[tune_id] == 0 or not self._controller.is_out_of_time()

    def complete_trial(self, tune_id: str, has_crashed: bool) -> None:
        number = self._running_trials.pop(tune_id, None)
        if number is None or not has_crashed:
            return
        self._coordinator.unlock_stages.remote(tune_id)
        trial = self._controller.state.trials[number]
        if trial.state == "unfinished":
            error = "The trial's process died. Check that the head node's memory did not run out."
            self._controller.record(trial.model_copy(update={"state": "failed", "error": error}))


class _Searcher(Searcher):
    def __init__(self, adapter: _TuneAdapter) -> None:
        super().__init__()
        self._adapter = adapter

    def suggest(self, trial_id: str) -> Any:
        return self._adapter.suggest_config(trial_id)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        self._adapter.complete_trial(trial_id, has_crashed=error)


class _Scheduler(FIFOScheduler):
    def __init__(self, adapter: _TuneAdapter) -> None:
        super().__init__()
        self._adapter = adapter

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        return self.CONTINUE if self._adapter.process_update(trial.trial_id, result[UPDATE_KEY]) else self.STOP


class _RemoveUpdateCallback(tune.Callback):
    """Leaves only metrics in a result. Tune calls the scheduler, which needs the update, before any callback."""

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        del result[UPDATE_KEY]
