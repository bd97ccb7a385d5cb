"""Running one function as a Ray task, with a device, event forwarding and retries."""

from collections.abc import Callable
from typing import Any

import ray
import torch

from captionry.utils.devices import select_worker_device, set_default_device
from captionry.utils.events import Progress, forward_logs
from captionry_jobs.runtime.events import EventSender, forward_worker_events
from captionry_jobs.runtime.recovery import run_with_retries
from captionry_jobs.runtime.resources import Placement, Resources


def run_task[Result](function: Callable[[Progress], Result], progress: Progress, description: str) -> Result:
    """Return `function(progress)`, computed in a worker process. Ray must be connected."""

    def run_attempt(progress: Progress) -> Result:
        placement = Resources.from_cluster().plan_single_task()
        # `max_calls=1` ends the process afterwards, which frees the model and resets the default device.
        define_task = ray.remote(num_cpus=placement.cpus, num_gpus=placement.gpus, max_retries=0, max_calls=1)
        task: Any = define_task(_call_function)
        with forward_worker_events(progress, f"{description} on {placement}") as sender:
            result_ref = task.remote(function, placement, sender)
            try:
                return ray.get(result_ref)
            except KeyboardInterrupt:
                ray.cancel(result_ref, force=True)
                raise

    return run_with_retries(run_attempt, progress)


def _call_function(function: Callable[[Progress], object], placement: Placement, sender: EventSender) -> object:
    torch.set_num_threads(placement.threads)
    with sender.forward_errors(), forward_logs(sender):
        set_default_device(select_worker_device(has_reserved_gpu=placement.gpus > 0))
        return function(sender)
