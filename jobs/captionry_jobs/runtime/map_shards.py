"""Processing images in shards on a Ray Data actor pool."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, cast

import numpy as np
import pyarrow as pa
import torch

from captionry.data import Example, ExampleTable
from captionry.features.store import SHARD_ROWS
from captionry.storage.paths import Location
from captionry.utils.devices import select_worker_device, set_default_device
from captionry.utils.events import Event, Progress, ProgressEvent, forward_logs
from captionry.utils.formatting import format_count
from captionry_jobs.runtime.recovery import run_with_retries
from captionry_jobs.runtime.resources import Placement, Resources
from captionry_jobs.runtime.storage_checks import require_shared

if TYPE_CHECKING:
    from captionry_jobs.runtime.events import EventSender

logger = logging.getLogger(__name__)

_IMAGE_TYPE = pa.struct(
    [("path", pa.string()), ("fingerprint", pa.string()), ("digest", pa.string()), ("crop", pa.list_(pa.float64()))]
)
# A row holds a whole shard. On GPUs Ray Data requires a batch size, and would otherwise repartition the shards.
_INPUT_SCHEMA = pa.schema([("shard", pa.int64()), ("images", pa.list_(_IMAGE_TYPE))])
_OUTPUT_SCHEMA = pa.schema([("shard", pa.int64()), ("failures", pa.map_(pa.string(), pa.string()))])


class ShardTask(ABC):
    """The computation for one shard of images. Each actor receives a copy.

    The task stores its results: Ray Data's `write_parquet` needs a spare CPU, and leaves a partial file if killed.
    """

    task: str  # the title of the progress bar
    loads: str  # the name of the model that `start` loads

    @abstractmethod
    def start(self) -> None:
        """Load the model."""

    @abstractmethod
    def __call__(self, images: list[Example], report_done: Callable[[int], None]) -> dict[str, str]:
        """Store the results of one shard, and return the error message for each path that failed."""


def map_shards(
    task: ShardTask, images: ExampleTable, store: Location, sample_image: Location, progress: Progress
) -> dict[str, str]:
    """Run `task` on all `images`, and return the error message for each path that failed.

    Every node must see `store` and `sample_image`.
    """
    pending_shards: dict[int, ExampleTable] = {}
    failures: dict[str, str] = {}

    def run_attempt(progress: Progress) -> None:
        require_shared(store, sample_image)
        pending_count = sum(map(len, pending_shards.values())) or len(images)
        placement = Resources.from_cluster().plan_extraction(pending_count)
        if not pending_shards:
            pending_shards.update(enumerate(_split_into_shards(images, placement.processes)))
        for index, shard_failures in _process_shards(task, dict(pending_shards), placement, len(images), progress):
            failures.update(shard_failures)
            del pending_shards[index]

    run_with_retries(run_attempt, progress)
    return failures


def _split_into_shards(images: ExampleTable, actor_count: int) -> list[ExampleTable]:
    """Give each actor equally many shards of equal size. Archived images are read fastest in path order."""
    shard_count = actor_count * math.ceil(len(images) / actor_count / SHARD_ROWS)
    return [images[indices] for indices in np.array_split(images.argsort_by("path"), shard_count)]


def _process_shards(
    task: ShardTask, shards: dict[int, ExampleTable], placement: Placement, total_count: int, progress: Progress
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the index and the failures of each shard once it is stored."""
    import ray.data

    from captionry_jobs.runtime.events import forward_worker_events

    pending_count = sum(map(len, shards.values()))
    done_count = total_count - pending_count

    def accumulate_progress(event: Event) -> None:
        nonlocal done_count
        if isinstance(event, ProgressEvent):
            done_count += event.done
            progress(ProgressEvent(task.task, done_count, total_count))

    logger.info(f"Loading {task.loads} on {placement} for {format_count(pending_count, 'image')}")
    with forward_worker_events(accumulate_progress, f"{task.task.lower()} on {placement}") as sender:
        inputs = ray.data.from_arrow([_build_input_table(index, shard) for index, shard in shards.items()])
        inputs.context.enable_progress_bars = False
        outputs = inputs.map_batches(
            _ShardActor,
            fn_constructor_args=(task, placement, sender),
            batch_size=1,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=placement.processes, max_tasks_in_flight_per_actor=1),
            num_cpus=placement.cpus,
            num_gpus=placement.gpus,
            # Ray would wait forever for a lost node's resources, and keep restarting an actor that an image crashes.
            max_restarts=0,
            max_task_retries=0,
        )
        for batch in outputs.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for row in cast(pa.Table, batch).to_pylist():
                yield row["shard"], dict(row["failures"])


def _build_input_table(index: int, shard: ExampleTable) -> pa.Table:
    field_names = _IMAGE_TYPE.names
    images = [{name: getattr(example, name) for name in field_names} for example in shard]
    return pa.Table.from_pylist([{"shard": index, "images": images}], _INPUT_SCHEMA)


class _ShardActor:
    def __init__(self, task: ShardTask, placement: Placement, sender: EventSender) -> None:
        self._task = task
        self._sender = sender
        torch.set_num_threads(placement.threads)
        with sender.forward_errors(), forward_logs(sender):
            set_default_device(select_worker_device(has_reserved_gpu=placement.gpus > 0))
            task.start()

    def __call__(self, table: pa.Table) -> pa.Table:
        (row,) = table.to_pylist()
        images = [Example("", "", [], **fields) for fields in row["images"]]

        def send_increment(image_count: int) -> None:
            self._sender(ProgressEvent("", image_count, len(images)))  # the driver sums the increments

        with self._sender.forward_errors():
            send_increment(0)
            failures = self._task(images, send_increment)
        return pa.Table.from_pylist([{"shard": row["shard"], "failures": failures}], _OUTPUT_SCHEMA)
