"""Training on Ray Train. One trainer runs every phase, because starting a trainer takes many seconds."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import ray.train
import torch
from ray.train.torch import get_device

from captionry.pipeline.plan import TrainingPlan
from captionry.pipeline.runner import StageRunner
from captionry.storage.scratch import create_scratch_directory
from captionry.training.callbacks import TrainerCallback
from captionry.training.distributed import DistributedContext
from captionry.utils.devices import select_worker_device, set_default_device
from captionry.utils.events import Progress, forward_logs, ignore_event
from captionry_jobs.runtime.cluster import is_private
from captionry_jobs.runtime.events import EventSender, forward_worker_events
from captionry_jobs.runtime.ray_internals import fit_torch_trainer
from captionry_jobs.runtime.recovery import run_with_retries
from captionry_jobs.runtime.rendezvous import build_torch_config
from captionry_jobs.runtime.resources import Placement
from captionry_jobs.runtime.storage_checks import require_shared
from captionry_jobs.runtime.train_metrics import LatestMetrics, report_metrics

logger = logging.getLogger(__name__)


def train(
    plan: TrainingPlan,
    plan_workers: Callable[[], Placement],
    progress: Progress,
    callback: TrainerCallback | None = None,
    phases: list[str] | None = None,
    ray_callbacks: Sequence[ray.train.UserCallback] = (),
) -> ray.train.Result:
    """Compute the stages of `plan` that the store lacks, or only those of `phases`. Ray must be connected.

    `plan_workers` is called for each attempt, since the cluster may have shrunk. `callback` runs in this process and
    receives every event. `ray_callbacks` run in Ray Train's controller and receive the periodic reports.
    """

    def run_attempt(progress: Progress) -> ray.train.Result:
        require_shared(plan.store)
        placement = plan_workers()
        logger.info(f"Starting training workers on {placement}")
        with (
            forward_worker_events(progress, f"training on {placement}", callback) as sender,
            create_scratch_directory(plan.store) as scratch,
        ):
            worker_plan = plan.copy_initial_checkpoint(scratch / "init")
            return fit_torch_trainer(
                lambda: _run_worker(worker_plan, phases, placement.threads, sender),
                has_dashboard=not is_private(),
                torch_config=build_torch_config(placement.processes),
                scaling_config=ray.train.ScalingConfig(
                    num_workers=placement.processes,
                    use_gpu=bool(placement.gpus),
                    resources_per_worker={"CPU": placement.cpus, "GPU": placement.gpus},
                ),
                run_config=ray.train.RunConfig(
                    name=scratch.name,
                    storage_path=scratch.parent.path,
                    storage_filesystem=scratch.filesystem,
                    callbacks=list[Any](ray_callbacks),  # Ray's annotations describe its earlier Train API
                ),
            )

    return run_with_retries(run_attempt, progress)


def _run_worker(plan: TrainingPlan, phases: list[str] | None, thread_count: int, sender: EventSender) -> None:
    torch.set_num_threads(thread_count)
    is_main_process = ray.train.get_context().get_world_rank() == 0
    with sender.forward_errors(), forward_logs(sender if is_main_process else ignore_event):
        has_reserved_gpu = bool(ray.get_gpu_ids())
        # The workers on one node see each other's GPUs.
        cuda_index = get_device().index if has_reserved_gpu and torch.cuda.is_available() else 0
        device = select_worker_device(has_reserved_gpu, cuda_index)
        set_default_device(device)
        metrics = LatestMetrics(sender)
        runner = StageRunner(plan, DistributedContext.from_process_group(device), sender, metrics)
        with report_metrics(metrics, {phase: plan.phases[phase].key for phase in phases or plan.phases}):
            if phases:
                runner.train(phases)
            else:
                runner.run()
