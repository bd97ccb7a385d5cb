"""Publishing a trainer's metrics through `ray.train.report`.

Three properties of Ray Train shape this module:
- `report` is a barrier that every rank must enter, but only rank 0 receives `TrainerCallback` events.
- `report` blocks until the controller has polled the previous report, which would stall short epochs.
- Callbacks receive every report, but `Result.metrics` holds only those that have a checkpoint.

So each rank reports from a background thread, at times that rank 0 broadcasts, and the last report has a checkpoint.
"""

import contextlib
import json
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path

import ray.train
from ray.train.collective import broadcast_from_rank_zero

from captionry.training.callbacks import MetricsEvent, TrainerCallback, ValidationEvent

_REPORT_INTERVAL_SECONDS = 2


class LatestMetrics(TrainerCallback):
    """Records the latest value of each metric, as in "mle/val/CIDEr", and passes each event on to `callback`."""

    def __init__(self, callback: TrainerCallback) -> None:
        self._callback = callback
        # Each event replaces the dictionary, so another thread can read it without a lock.
        self.values: dict[str, float] = {}

    def on_metrics(self, event: MetricsEvent) -> None:
        values = event.values | {"step": event.step}
        self.values = self.values | {f"{event.phase}/{name}": value for name, value in values.items()}
        self._callback.on_metrics(event)

    def on_validation(self, event: ValidationEvent) -> None:
        self.values = self.values | {f"{event.phase}/epoch": event.epoch}
        self._callback.on_validation(event)


@contextlib.contextmanager
def report_metrics(metrics: LatestMetrics, stage_keys: Mapping[str, str]) -> Iterator[None]:
    """Report rank 0's `metrics` periodically and at the end of the block. Every rank must enter the block.

    The final checkpoint holds only `stage_keys`, the key of each phase's stage, because the weights are in the store.
    """
    finished = threading.Event()
    outcome: Future[None] = Future()

    def run_reporter() -> None:
        try:
            _report_until_finished(metrics, finished)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    # If the block raises, another rank may never reach the barrier. The thread then ends with the worker process.
    threading.Thread(target=run_reporter, daemon=True).start()
    yield
    finished.set()
    outcome.result()
    if ray.train.get_context().get_world_rank() != 0:
        ray.train.report({})
        return
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "stages.json").write_text(json.dumps(dict(stage_keys)), "utf-8")
        ray.train.report(metrics.values, ray.train.Checkpoint.from_directory(directory))


def _report_until_finished(metrics: LatestMetrics, finished: threading.Event) -> None:
    is_main_process = ray.train.get_context().get_world_rank() == 0
    reported_values: dict[str, float] = {}
    while True:
        # The other ranks wait inside the broadcast.
        is_finished = is_main_process and finished.wait(_REPORT_INTERVAL_SECONDS)
        values = metrics.values  # empty on the other ranks; a broadcast is limited to 1 KB
        is_finished, has_changed = broadcast_from_rank_zero((is_finished, values != reported_values))
        if is_finished:
            return
        if has_changed:
            ray.train.report(values)
            reported_values = values
