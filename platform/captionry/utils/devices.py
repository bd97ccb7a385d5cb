"""Device and precision. Call these where the work runs: a cluster's head often has no GPU."""

import socket
import subprocess

import torch
from torch import Tensor

from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import get_first_line

_NVIDIA_SMI_TIMEOUT_SECONDS = 10

_default_device: torch.device | None = None


def select_device() -> torch.device:
    """Return the device set by `set_default_device`, else an available GPU, else the CPU."""
    if _default_device is not None:
        return _default_device
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def set_default_device(device: torch.device) -> None:
    """Make `select_device` return `device` for the rest of this process."""
    global _default_device
    _default_device = device


def select_worker_device(has_reserved_gpu: bool, cuda_index: int = 0) -> torch.device:
    """Return the device that matches a worker's reservation. Ray does not hide GPUs from a worker that reserved none.

    Raises `CaptionryError` if the worker reserved a GPU and PyTorch cannot run a kernel on it.
    """
    if not has_reserved_gpu:
        return torch.device("cpu")
    if torch.backends.mps.is_available():  # Ray counts Apple's GPU as one GPU
        return torch.device("mps")
    device = torch.device("cuda", cuda_index)
    try:
        # `torch.cuda.is_available` is also true for a GPU whose architecture this build has no kernels for.
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA raises AssertionError
        raise CaptionryError(
            f"A worker on {socket.gethostname()} reserved a GPU that PyTorch cannot use. "
            f"NVIDIA driver: {_query_driver_version() or 'not found'}; "
            f"PyTorch {torch.__version__}, CUDA version: {torch.version.cuda or 'none'}. "
            "Install a driver and a PyTorch build that match. To use the CPUs instead, set CUDA_VISIBLE_DEVICES='' "
            f"or start the node with --num-gpus=0. PyTorch reported: {get_first_line(error)}"
        ) from error
    torch.cuda.set_device(device)
    return device


def _query_driver_version() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        output = subprocess.check_output(command, text=True, timeout=_NVIDIA_SMI_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return None
    return output.partition("\n")[0].strip()


def select_compute_dtype(precision: str, device: torch.device, *, for_training: bool) -> torch.dtype:
    """Return the dtype for `precision`. `auto` is bfloat16 on hardware that supports it natively.

    Otherwise `auto` is float32, which is faster than emulated bfloat16, or float16 for inference on a GPU. Training in
    float16 would need loss scaling. With `int8`, the operations that are not quantized use the dtype of `auto`.
    """
    if precision not in ("auto", "int8"):
        return getattr(torch, precision)
    if device.type == "cuda":
        has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    if has_native_bfloat16:
        return torch.bfloat16
    return torch.float32 if for_training or device.type == "cpu" else torch.float16


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`. A copy to a GPU uses pinned memory, so that it does not synchronize the host."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
