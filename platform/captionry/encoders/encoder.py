"""Computing features from images. Extraction, batch captioning and serving all use `Encoder`."""

import logging
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional

from captionry.encoders import openvino_runtime
from captionry.encoders.backbones import BACKBONES
from captionry.encoders.features import Features
from captionry.encoders.spec import EncoderSpec
from captionry.images import ImageSource, read_ahead
from captionry.images.preprocessing import View
from captionry.utils.devices import move_to_device, select_compute_dtype
from captionry.utils.errors import CaptionryError, ImageError
from captionry.utils.formatting import get_first_line

logger = logging.getLogger(__name__)

_MAX_BATCH_SIZE = 64
_CPU_IMAGES_PER_THREAD = 8
_FLOAT16_MAX = torch.finfo(torch.float16).max

_BackboneFunction = Callable[[Tensor], tuple[Tensor, Tensor]]


class Encoder:
    """A frozen backbone with its normalization and pooling. On a CPU it runs on OpenVINO if possible."""

    def __init__(self, spec: EncoderSpec, device: torch.device) -> None:
        self.spec = spec
        self.device = device
        self.dtype = select_compute_dtype(spec.precision, device, for_training=False)
        self._directory = spec.fetch_directory()
        self._backbone = self._build_openvino_backbone() or self._build_eager_backbone()
        self._mean = torch.tensor(spec.preprocessing.mean, device=device).view(3, 1, 1) * 255
        self._std = torch.tensor(spec.preprocessing.std, device=device).view(3, 1, 1) * 255

    @property
    def batch_size(self) -> int:
        """The number of images that saturates the device."""
        if self._is_on_cpu:
            return min(_CPU_IMAGES_PER_THREAD * torch.get_num_threads(), _MAX_BATCH_SIZE)
        return _MAX_BATCH_SIZE

    @torch.no_grad()
    def encode(self, pixels: list[np.ndarray]) -> Features:
        """Map preprocessed images, each [height, width, 3], to features on the CPU, in the store's float16."""
        batches = []
        for start in range(0, len(pixels), self.batch_size):
            batch = move_to_device(torch.from_numpy(np.stack(pixels[start : start + self.batch_size])), self.device)
            pooled, feature_map = self._backbone((batch.permute(0, 3, 1, 2) - self._mean) / self._std)
            if self.device.type == "mps":  # adaptive pooling on MPS requires sizes that divide evenly
                feature_map = feature_map.cpu()
            grid = functional.adaptive_avg_pool2d(feature_map.float(), self.spec.grid).flatten(2).transpose(1, 2)
            batches.append(Features(_clamp_to_float16(pooled), _clamp_to_float16(grid)))
        features = Features.concatenate(batches).to(torch.device("cpu"))
        if features.to_flat().isnan().any():
            raise CaptionryError(
                f"The encoder {self.spec.name} produced NaN in {self.dtype}. Set encoder.precision to float32."
            )
        return features

    def encode_all(
        self, sources: Iterable[ImageSource | View], chunk_size: int, thread_count: int
    ) -> Iterator[tuple[list[ImageError | None], Features | None]]:
        """Yield, for each chunk, an error or None per source, and the features of the sources without an error."""
        for errors, pixels in read_ahead(self.spec.preprocessing.load_pixels, sources, chunk_size, thread_count):
            yield errors, self.encode(pixels) if pixels else None

    @property
    def _is_on_cpu(self) -> bool:
        return self.device.type == "cpu"

    def _build_openvino_backbone(self) -> _BackboneFunction | None:
        if not (self._is_on_cpu and openvino_runtime.is_available()):
            return None
        batch_size = BACKBONES[self.spec.family].cpu_batch_size
        try:
            return openvino_runtime.ExportedBackbone(self.spec, self.dtype, batch_size, self._load_backbone)
        except openvino_runtime.ExportError as error:
            logger.info(f"{self.spec.name} runs on PyTorch, which is slower. The OpenVINO export failed ({error}).")
            return None

    def _build_eager_backbone(self) -> _BackboneFunction:
        """Cast only linear and convolution layers: residual sums in bfloat16 would nearly double the error."""
        backbone = self._load_backbone().to(self.device)
        for layer in backbone.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):  # otherwise autocast would cast them at every call
                layer.to(self.dtype)

        @torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)
        def run_backbone(pixels: Tensor) -> tuple[Tensor, Tensor]:
            # CPU kernels round differently at each batch size, which would make a caption depend on its batch.
            batches = pixels.split(1 if self._is_on_cpu else len(pixels))
            pooled_batches, map_batches = zip(*map(backbone, batches), strict=True)
            return torch.cat(pooled_batches), torch.cat(map_batches)

        return run_backbone

    def _load_backbone(self) -> nn.Module:
        try:
            return BACKBONES[self.spec.family](self._directory).float().eval().requires_grad_(False)
        except (OSError, RuntimeError, ValueError, SafetensorError) as error:
            raise CaptionryError(
                f"Cannot load the encoder in {self._directory} ({get_first_line(error)}). Replace its files."
            ) from error


def _clamp_to_float16(values: Tensor) -> Tensor:
    return values.float().clamp(-_FLOAT16_MAX, _FLOAT16_MAX).half()
