"""One module for each encoder family.

Each maps pixels [B, 3, H, W] to a pooled vector [B, P] and a feature map [B, C, h, w]. `cpu_batch_size` is the largest
batch that OpenVINO runs at once.
"""

import math
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from captionry.encoders.hub import load_transformers_model


class TimmBackbone(nn.Module):
    # Some architectures (VGG, XCiT, PVT) round differently at each batch size, which would change captions.
    cpu_batch_size = 1

    def __init__(self, directory: Path) -> None:
        super().__init__()
        import timm

        self.network: Any = timm.create_model(f"local-dir:{directory}", pretrained=True)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = self.network.forward_features(pixels)
        pooled = self.network.forward_head(output, pre_logits=True).flatten(1)
        if isinstance(output, list | tuple):  # one output for each branch
            output = output[-1]
        if output.ndim == 2:  # the output is already pooled
            return pooled, output[:, :, None, None]
        if output.ndim == 3:
            prefix_token_count = getattr(self.network, "num_prefix_tokens", 0)
            return pooled, _reshape_to_map(output[:, prefix_token_count:])
        channel_count = self.network.num_features
        if output.shape[1] != channel_count and output.shape[3] == channel_count:  # channels last
            return pooled, output.permute(0, 3, 1, 2)
        return pooled, output


class SiglipBackbone(nn.Module):
    cpu_batch_size = 4

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.network = load_transformers_model("SiglipVisionModel", directory)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = self.network(pixels)
        return output.pooler_output, _reshape_to_map(output.last_hidden_state)


class Dinov2Backbone(nn.Module):
    cpu_batch_size = 4

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.network = load_transformers_model("AutoModel", directory)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = self.network(pixels)
        prefix_token_count = 1 + getattr(self.network.config, "num_register_tokens", 0)
        return output.pooler_output, _reshape_to_map(output.last_hidden_state[:, prefix_token_count:])


Backbone = TimmBackbone | SiglipBackbone | Dinov2Backbone
BACKBONES: dict[str, type[Backbone]] = {"timm": TimmBackbone, "siglip": SiglipBackbone, "dinov2": Dinov2Backbone}


def _reshape_to_map(tokens: Tensor) -> Tensor:
    """Reshape [B, tokens, C] to [B, C, side, side]. Leading tokens in excess of a square are class tokens."""
    side = math.isqrt(tokens.shape[1])
    return tokens[:, -side * side :].unflatten(1, (side, side)).permute(0, 3, 1, 2)
