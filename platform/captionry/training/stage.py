"""The files of one pipeline stage, in a store directory that is keyed by the stage's inputs."""

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from captionry.storage.cache_keys import compute_cache_key
from captionry.storage.format_versions import check_format
from captionry.storage.paths import Location
from captionry.training.distributed import DistributedContext
from captionry.utils.errors import CaptionryError

FORMAT_VERSION = 1

_RESULT_FILE = "result.json"
_WEIGHTS_FILE = "weights.safetensors"
_CAPTIONS_FILE = "captions.json"
_CHECKPOINT_FILE = "checkpoint.pt"

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Stage:
    directory: Location

    @classmethod
    def from_inputs(cls, store: Location, name: str, *inputs: Any) -> "Stage":
        return cls(store / "stages" / f"{name}-{compute_cache_key(*inputs)}")

    @property
    def key(self) -> str:
        return self.directory.name

    def is_done(self) -> bool:
        return (self.directory / _RESULT_FILE).is_file()

    def is_started(self) -> bool:
        return self.is_done() or (self.directory / _CHECKPOINT_FILE).is_file()

    def read_result(self) -> dict[str, Any]:
        return self._pop_format_version((self.directory / _RESULT_FILE).read_json())

    def load_weights(self) -> Weights:
        return safetensors.torch.load((self.directory / _WEIGHTS_FILE).read_bytes())

    def read_captions(self) -> list[str]:
        """Return the captions of the best validation. Only a stage that trains a generator has them."""
        return (self.directory / _CAPTIONS_FILE).read_json()

    def finish(self, result: dict[str, Any], weights: Weights | None = None, captions: Sequence[str] = ()) -> None:
        """Write the stage's outputs, and delete its checkpoint."""
        if captions:
            (self.directory / _CAPTIONS_FILE).write_json(captions)
        if weights is not None:
            (self.directory / _WEIGHTS_FILE).write_bytes(safetensors.torch.save(weights))
        # The result is written last, because its existence marks the stage as done.
        (self.directory / _RESULT_FILE).write_json({"format_version": FORMAT_VERSION, **result})
        (self.directory / _CHECKPOINT_FILE).delete()

    def load_checkpoint(self, dist_context: DistributedContext) -> dict[str, Any] | None:
        """Return the checkpoint on the CPU, or None if there is none. All workers must call this method."""
        file = self.directory / _CHECKPOINT_FILE
        data = dist_context.broadcast_from_main(lambda: file.read_bytes() if file.is_file() else None)
        if data is None:
            return None
        try:
            return self._pop_format_version(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))
        except (RuntimeError, ValueError, EOFError, pickle.UnpicklingError) as error:
            raise CaptionryError(f"{file} is damaged. Delete it to restart its phase from step 0.") from error

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        buffer = io.BytesIO()
        torch.save({"format_version": FORMAT_VERSION, **state}, buffer)
        (self.directory / _CHECKPOINT_FILE).write_bytes(buffer.getbuffer())

    def _pop_format_version(self, content: dict[str, Any]) -> dict[str, Any]:
        """Return `content` without its format version. Raise `CaptionryError` if the version is unsupported."""
        check_format(content.pop("format_version", None), FORMAT_VERSION, str(self.directory))
        return content
