"""8-bit linear layers, in the form that OpenVINO compiles to integer matrix multiplications.

Activations are quantized dynamically, with one scale per token. This needs no calibration images, which bundles lack.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

_INT8_MAX = 127
_MIN_SCALE = 1e-12  # avoids a division by zero for a row of zeros


@torch.library.register_fake("aten::fake_quantize_per_tensor_affine_cachemask", allow_override=True)
def _infer_fake_quantize_shapes(values: Tensor, *_: float) -> tuple[Tensor, Tensor]:
    """PyTorch lacks a fake kernel for this operator, and needs one to export it with a dynamic batch size."""
    return torch.empty_like(values), torch.empty_like(values, dtype=torch.bool)


class Int8Linear(nn.Module):
    """A linear layer with symmetric int8 weights, and one scale per output channel."""

    quantized_weight: Tensor  # [outputs, inputs]
    scales: Tensor  # [outputs, 1]

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias = linear.bias
        self.register_buffer("scales", _compute_scales(linear.weight))
        self.register_buffer("quantized_weight", (linear.weight / self.scales).round().to(torch.int8))

    @property
    def weight(self) -> Tensor:
        return self.quantized_weight.float() * self.scales

    def forward(self, values: Tensor) -> Tensor:
        scales = _compute_scales(values)
        quantized_values = torch.fake_quantize_per_tensor_affine(values / scales, 1.0, 0, -_INT8_MAX - 1, _INT8_MAX)
        outputs = functional.linear(quantized_values, self.weight) * scales
        return outputs if self.bias is None else outputs + self.bias


def quantize_linear_layers(module: nn.Module) -> None:
    """Replace the linear layers in place. Pooling heads are skipped, because they cost little."""
    for name, child in module.named_children():
        if type(child) is nn.Linear:
            setattr(module, name, Int8Linear(child))
        elif name not in ("head", "attn_pool"):
            quantize_linear_layers(child)


def _compute_scales(values: Tensor) -> Tensor:
    return values.abs().amax(-1, keepdim=True) / _INT8_MAX + _MIN_SCALE
