"""Captionry's side of the comparisons that run in one process."""

import time
from typing import Any

import torch

from benchmarks.baselines import reward_batches
from benchmarks.measure import measure_rate
from benchmarks.workload import Overrides, Workload
from captionry.encoders.encoder import Encoder
from captionry.metrics.token_scores import CiderD
from captionry.pipeline.runner import StageRunner
from captionry.text.vocabulary import PAD
from captionry.training.distributed import DistributedContext
from captionry.training.validation import decode_split
from captionry.utils.devices import select_device
from captionry.utils.events import ignore_event


def encode(workload: Workload, overrides: Overrides, batches: int) -> dict[str, float]:
    encoder = Encoder(workload.resolve_encoder(overrides), select_device())
    files = workload.photo_files((batches + 1) * encoder.batch_size)
    chunks = encoder.encode_all(files, encoder.batch_size, torch.get_num_threads())
    next(chunks)
    started = time.perf_counter()
    return {"rate": sum(len(errors) for errors, _ in chunks) / (time.perf_counter() - started)}


def train(workload: Workload, overrides: Overrides) -> dict[str, float]:
    StageRunner(workload.build_plan(overrides), DistributedContext(select_device())).run()
    return {}


def measure_beam_search(workload: Workload, overrides: Overrides) -> dict[str, Any]:
    """The validation split as `evaluate` decodes it, with the MLE model that `overrides` gave."""
    plan = workload.build_plan(overrides)
    dist_context = DistributedContext(select_device())
    generator = plan.load_generator("mle").to(dist_context.device)
    arguments = (
        plan.splits["val"].features,
        plan.recipe.decoding,
        plan.recipe.text.max_length,
        dist_context,
        ignore_event,
    )
    lengths = [len(caption) - caption.count(PAD) for caption in decode_split(generator, *arguments)]
    return {"rate": measure_rate(lambda _: len(decode_split(generator, *arguments)), range(7)), "lengths": lengths}


def measure_reward(workload: Workload) -> dict[str, float]:
    plan = workload.build_plan()
    cider = CiderD(plan.splits["train"].captions.iterate_batches(plan.recipe.text.max_length))
    return {"rate": measure_rate(lambda pair: cider(*pair).cpu().numel(), reward_batches(plan, 180) * 5)}
