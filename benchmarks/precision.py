"""What lower precision costs in validation CIDEr."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.measure import Table
from benchmarks.ratios import train
from benchmarks.workload import Workload
from captionry.bundle import Bundle
from captionry.decoding import decode
from captionry.encoders import openvino_runtime
from captionry.encoders.encoder import Encoder
from captionry.encoders.features import Features
from captionry.metrics.bootstrap import run_paired_test
from captionry.metrics.image_statistics import PerImageStatistics
from captionry.utils.devices import select_compute_dtype, select_device


class Bfloat16Products(torch.overrides.TorchFunctionMode):
    """As autocast gets them from hardware: bfloat16 in, float32 sums, bfloat16 out. PyTorch's emulation is slow."""

    _PRODUCTS = (functional.linear, functional.conv2d, functional.scaled_dot_product_attention)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in self._PRODUCTS or not torch.is_autocast_enabled("cpu"):
            return func(*args, **kwargs or {})
        rounded = (value.bfloat16().float() if isinstance(value, Tensor) else value for value in args)
        with torch.autocast("cpu", enabled=False):
            return func(*rounded, **kwargs or {}).bfloat16()


def measure_precision(workload: Workload) -> Table:
    """The default recipe is trained with `--precision`, features included, and then given other encoders' features."""
    train(workload, "gan", {"evaluation.meteor": False})
    bundle = Bundle.load(workload.scratch / "run")
    examples = workload.read_dataset(workload.prepare_photos()).split("val")
    files = [example.path for example in examples]
    references = [example.captions for example in examples]
    reference = PerImageStatistics(
        _generate_captions(bundle, workload.build_plan().splits["val"].features.read(range(len(files)))), references
    )

    def build_row(name: str, precision: str) -> tuple[str, ...]:
        image_statistics = PerImageStatistics(
            _generate_captions(bundle, _encode(workload, precision, files)), references
        )
        test: dict[str, Any] = run_paired_test(reference, image_statistics)["CIDEr"]
        unchanged = sum(
            caption == reference.results[image] for image, caption in image_statistics.results.items()
        ) / len(files)
        change = "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * v for v in (test["difference"], *test["interval"])))
        return name, f"{100 * test['second']:.1f}", change, f"{unchanged:.0%}"

    yield "Encoder", "Validation CIDEr x100", "Change, with its 95% interval", "Same captions"
    yield "As in training", f"{100 * reference.compute_scores()['CIDEr']:.1f}", "", ""
    is_native = select_compute_dtype("auto", select_device(), for_training=True) == torch.bfloat16
    if is_native:
        other = "float32" if workload.precision == "auto" else "bfloat16"
        yield build_row(other, other)
    yield build_row("int8", "int8")
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(openvino_runtime, "is_available", return_value=False))
        if not is_native:
            stack.enter_context(Bfloat16Products())
        yield build_row("bfloat16 on PyTorch" + ", emulated" * (not is_native), "bfloat16")


def _encode(workload: Workload, precision: str, files: list[str]) -> Features:
    encoder = Encoder(workload.resolve_encoder({"encoder.precision": precision}), select_device())
    chunks = encoder.encode_all(files, encoder.batch_size, torch.get_num_threads())
    return Features.concatenate([features for _, features in chunks if features])


def _generate_captions(bundle: Bundle, features: Features) -> list[str]:
    tokens = decode(bundle.generator, features, bundle.recipe.decoding, bundle.recipe.text.max_length)
    return [bundle.vocabulary.to_text(caption) for caption in tokens.tolist()]
