"""Running a backbone on OpenVINO, which is the fastest CPU runtime measured (docs/performance.md).

The PyTorch model is exported once on each machine. After that, neither transformers nor timm has to be imported.
"""

import contextlib
import functools
import importlib.util
import logging
import math
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn

from captionry.encoders.quantized import quantize_linear_layers
from captionry.encoders.spec import EncoderSpec
from captionry.storage.cache_keys import compute_cache_key
from captionry.utils.formatting import get_first_line

logger = logging.getLogger(__name__)

_EXPORT_VERSION = 1  # increment it when the output of a backbone or of its quantization changes
_MAX_STREAMS = 8
_MAX_RELATIVE_ERROR = 1e-3


class ExportError(Exception):
    """The backbone cannot be exported to OpenVINO, or the export cannot be saved."""


def is_available() -> bool:
    return importlib.util.find_spec("openvino") is not None


class ExportedBackbone:
    """A replacement for a backbone module. It accepts any batch size, and uses PyTorch's thread count."""

    def __init__(
        self, spec: EncoderSpec, dtype: torch.dtype, batch_size: int, load_backbone: Callable[[], nn.Module]
    ) -> None:
        """`load_backbone` is called only if there is no cached export. `batch_size` limits each inference request."""
        self._dtype = dtype
        self._batch_size = batch_size
        self._get_compiled_model = functools.cache(self._compile_model)
        is_int8 = spec.precision == "int8"
        key = compute_cache_key(_EXPORT_VERSION, spec.checksum, spec.preprocessing.size, is_int8)
        with _lock_cache_directory(key) as directory:
            try:
                self._model = _get_core().read_model(directory / "model.xml")
            except RuntimeError:  # the export is missing, damaged, or from a newer OpenVINO
                logger.info(f"Exporting {spec.name} for this CPU, once")
                model = _export_backbone(load_backbone(), spec.preprocessing.size, batch_size, is_int8)
                _save_model(model, directory)
                del model  # frees the weights before they are read again
                self._model = _get_core().read_model(directory / "model.xml")

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Map pixels [B, 3, H, W] to a pooled vector [B, P] and a feature map [B, C, h, w]."""
        # Parallel streams use the threads better than one request at a time on all threads.
        thread_count = torch.get_num_threads()
        stream_count = min(thread_count, _MAX_STREAMS)
        if len(pixels) < stream_count:
            stream_count = 1
        requests_per_stream = math.ceil(len(pixels) / stream_count / self._batch_size)
        batches = pixels.contiguous().tensor_split(min(requests_per_stream * stream_count, len(pixels)))
        compiled_model = self._get_compiled_model(thread_count, stream_count)
        requests = [compiled_model.create_infer_request() for _ in batches]
        for request, batch in zip(requests, batches, strict=True):
            request.start_async(batch.numpy())
        for request in requests:
            request.wait()
        return _concatenate_outputs(requests, 0), _concatenate_outputs(requests, 1)

    def _compile_model(self, thread_count: int, stream_count: int) -> Any:
        options = {
            "INFERENCE_PRECISION_HINT": "bf16" if self._dtype == torch.bfloat16 else "f32",
            "INFERENCE_NUM_THREADS": thread_count,
            "NUM_STREAMS": stream_count,
            "ENABLE_CPU_PINNING": False,  # otherwise every process on the machine is pinned to the same cores
        }
        return _get_core().compile_model(self._model, "CPU", options)


def _concatenate_outputs(requests: list[Any], output_index: int) -> Tensor:
    return torch.cat([torch.from_numpy(request.get_output_tensor(output_index).data) for request in requests])


def _import_openvino() -> Any:
    # Importing OpenVINO sends telemetry, unless the import of this package fails.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


@functools.cache
def _get_core() -> Any:
    return _import_openvino().Core()


def _build_random_pixels(image_count: int, size: tuple[int, int], seed: int) -> Tensor:
    return torch.rand(image_count, 3, *size, generator=torch.Generator().manual_seed(seed)) * 2 - 1


@torch.no_grad()
def _export_backbone(backbone: nn.Module, size: tuple[int, int], batch_size: int, is_int8: bool) -> Any:
    """Return an OpenVINO model. Tracing can miss control flow, so the model is validated on a second batch."""
    tracing_pixels = _build_random_pixels(min(batch_size, 2), size, seed=0)
    validation_pixels = _build_random_pixels(1, size, seed=1)
    dynamic_dimensions = {0: torch.export.Dim.AUTO} if batch_size > 1 else {}

    def convert_backbone() -> Any:
        with warnings.catch_warnings(action="ignore"):
            program = torch.export.export(backbone, (tracing_pixels,), dynamic_shapes=[dynamic_dimensions])
            return _import_openvino().convert_model(program, input=[-1 if dynamic_dimensions else 1, 3, *size])

    try:
        model = convert_backbone()
        _validate_export(model, backbone, validation_pixels)
        if is_int8:
            quantize_linear_layers(backbone)
            model = convert_backbone()
    except Exception as error:  # tracing runs the model's code, which may raise any exception
        raise ExportError(get_first_line(error)) from error
    return model


def _validate_export(model: Any, backbone: nn.Module, pixels: Tensor) -> None:
    outputs = _get_core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(pixels.numpy()).to_tuple()
    for actual, expected in zip(outputs, backbone(pixels), strict=True):
        distance = torch.dist(torch.from_numpy(actual), expected)
        if not distance <= _MAX_RELATIVE_ERROR * expected.norm():  # also true for NaN
            relative_error = float(distance / expected.norm())
            raise ValueError(f"expected a relative error of at most {_MAX_RELATIVE_ERROR}; got {relative_error:.2g}")


def _save_model(model: Any, directory: Path) -> None:
    partial_directory = directory.with_suffix(".partial")
    try:
        _import_openvino().save_model(model, partial_directory / "model.xml", compress_to_fp16=False)
        shutil.rmtree(directory, ignore_errors=True)
        partial_directory.rename(directory)
    except (OSError, RuntimeError) as error:
        shutil.rmtree(partial_directory, ignore_errors=True)
        raise ExportError(f"cannot write {directory}: {get_first_line(error)}") from error


@contextlib.contextmanager
def _lock_cache_directory(key: str) -> Iterator[Path]:
    """Yield the directory of an export in the hub's asset cache, locked so that only one process exports."""
    from huggingface_hub import constants

    with contextlib.ExitStack() as stack:
        directory = Path(constants.HF_ASSETS_CACHE) / "captionry" / key
        try:
            stack.enter_context(FileLock(directory.with_suffix(".lock")))
        except OSError:  # the cache is read-only, as in some containers
            if not directory.is_dir():
                directory = Path(stack.enter_context(tempfile.TemporaryDirectory())) / key
        yield directory
