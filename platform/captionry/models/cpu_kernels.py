"""Replacements for `nn.Dropout` and `nn.Linear` that are faster on a CPU. Other devices use PyTorch's kernels."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_BYTE_VALUE_COUNT = 256
_HAS_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


class Dropout(nn.Module):
    """Dropout whose rate is rounded to a multiple of 1/256.

    On a CPU, `nn.Dropout` generates one random number per value. This class uses one byte of an int64 per value.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.threshold = round(rate * _BYTE_VALUE_COUNT)

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or not self.threshold:
            return values
        if not values.is_cpu:
            return functional.dropout(values, self.threshold / _BYTE_VALUE_COUNT)
        random_integers = torch.empty(math.ceil(values.numel() / torch.int64.itemsize), dtype=torch.int64)
        random_integers.random_(-(2**63), None)
        random_bytes = random_integers.view(torch.uint8)[: values.numel()].view(values.shape)
        keep_mask = random_bytes >= self.threshold
        scale = _BYTE_VALUE_COUNT / (_BYTE_VALUE_COUNT - self.threshold)
        return values * keep_mask.view(torch.uint8).to(values.dtype) * scale


class Linear(nn.Linear):
    """`nn.Linear`, computed by `apply_linear`."""

    def forward(self, values: Tensor) -> Tensor:
        return apply_linear(values, self.weight, self.bias)


def apply_linear(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `functional.linear`, with oneDNN for float32 inference on a CPU that has AVX-512.

    PyTorch dispatches float32 products to MKL, which does not use AVX-512 on AMD CPUs. oneDNN halves the decoding time.
    """
    is_plain_inference = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    if _HAS_AVX512 and is_plain_inference and values.is_cpu and values.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(values, weight, bias, "none", [], "")
    return functional.linear(values, weight, bias)
