"""The Ray Tune actor that runs one trial at a time."""

import contextlib
import queue
import threading
import time
import traceback
from dataclasses import dataclass
from typing import Any

import ray
from ray import tune

from captionry.pipeline.plan import TrainingPlan
from captionry.search.state import Trial
from captionry.training.callbacks import MetricsEvent
from captionry.utils.devices import select_worker_device, set_default_device
from captionry.utils.formatting import get_first_line
from captionry_jobs.runtime.events import CancelledError
from captionry_jobs.search.trial import TrialContext, run_trial

UPDATE_KEY = "captionry_update"  # the key of the `TrialUpdate` in a Tune result

_HEARTBEAT_INTERVAL_SECONDS = 2
_LOCK_POLL_INTERVAL_SECONDS = 0.5
_ASSIGNMENT_POLL_INTERVAL_SECONDS = 0.05


@dataclass(frozen=True)
class TrialUpdate:
    """What a trial has sent to the driver since its previous Tune result."""

    logs: list[str]
    metrics: list[MetricsEvent]
    trial: Trial | None  # None if the record is unchanged


class Trainable(tune.Trainable):
    """Runs a trial on a thread. `step` returns at least once per heartbeat, so Tune can stop the trial at any time.

    Tune's `config` holds the trial's hyperparameters. Its record, which has the same values and any earlier results,
    comes from the `TrialCoordinator`.
    """

    _session: _TuneSession
    _latest_record: Trial

    def setup(self, config: dict[str, Any], context: TrialContext, coordinator: Any) -> None:  # type: ignore[override]
        set_default_device(select_worker_device(has_reserved_gpu=False))  # only its training workers reserve GPUs
        self._context = context
        self._coordinator = coordinator
        self._start_trial()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self._start_trial()
        return True

    def step(self) -> dict[str, Any]:
        """Return the validation metrics of the trial's best model so far, which include the objective."""
        update = self._session.wait_for_update()
        if update.trial:
            self._latest_record = update.trial
        record = self._latest_record
        return record.figures | {
            "trial_number": record.number,
            "epoch": record.curve[-1][0] if record.curve else 0,
            UPDATE_KEY: update,
        }

    def cleanup(self) -> None:
        """Cancel the trial, and wait until its workers have released their resources."""
        self._session.cancel()
        self._thread.join()

    def _start_trial(self) -> None:
        while (trial := ray.get(self._coordinator.pop_trial.remote(self.trial_id))) is None:
            time.sleep(_ASSIGNMENT_POLL_INTERVAL_SECONDS)
        self._latest_record = trial.model_copy(deep=True)
        self._session = _TuneSession(self.trial_id, self._coordinator)
        self._thread = threading.Thread(target=self._run_trial, args=[trial, self._session], daemon=True)
        self._thread.start()

    def _run_trial(self, trial: Trial, session: _TuneSession) -> None:
        try:
            run_trial(self._context, trial, session)
        except CancelledError:
            return
        except Exception as error:  # an exception that ends a thread would not reach Tune
            traceback.print_exception(error)
            trial.state = "failed"
            trial.error = f"{type(error).__name__}: {get_first_line(error)}"
        finally:
            session.unlock_stages()
        session.report_trial(trial)


class _TuneSession:
    """A `TrialSession` that queues what the trial's thread reports until `Trainable.step` collects it."""

    def __init__(self, tune_id: str, coordinator: Any) -> None:
        self._tune_id = tune_id
        self._coordinator = coordinator
        self._logs: queue.Queue[str] = queue.Queue()
        self._metrics: queue.Queue[MetricsEvent] = queue.Queue()
        self._records: queue.Queue[Trial] = queue.Queue()
        self._is_cancelled = False

    def lock_stages(self, plan: TrainingPlan) -> None:
        while True:
            pending_keys = {stage.key for stage in plan.phases.values() if not stage.is_done()}
            if ray.get(self._coordinator.try_lock_stages.remote(self._tune_id, pending_keys)):
                return
            self.raise_if_cancelled()
            time.sleep(_LOCK_POLL_INTERVAL_SECONDS)

    def unlock_stages(self) -> None:
        self._coordinator.unlock_stages.remote(self._tune_id)

    def report_trial(self, trial: Trial) -> None:
        # Validation copies the record and converts its values to the field types, such as integer epochs to floats.
        self._records.put(Trial.model_validate(trial.model_dump()))

    def report_metrics(self, event: MetricsEvent) -> None:
        self._metrics.put(event)

    def report_log(self, text: str) -> None:
        self._logs.put(text)

    def cancel(self) -> None:
        self._is_cancelled = True

    def raise_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise CancelledError

    def wait_for_update(self) -> TrialUpdate:
        """Wait up to one heartbeat for the next record. Records are sent one at a time, so that ASHA sees each."""
        record = None
        with contextlib.suppress(queue.Empty):
            record = self._records.get(timeout=_HEARTBEAT_INTERVAL_SECONDS)
        return TrialUpdate(_drain_queue(self._logs), _drain_queue(self._metrics), record)


def _drain_queue[Item](items: queue.Queue[Item]) -> list[Item]:
    return [items.get() for _ in range(items.qsize())]
