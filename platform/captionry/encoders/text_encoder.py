"""Frozen text encoders: a sentence encoder for guidance captions, and SigLIP's text tower."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from captionry.encoders import hub
from captionry.storage.paths import Location
from captionry.utils.devices import select_compute_dtype
from captionry.utils.errors import CaptionryError
from captionry.utils.events import Progress, ProgressEvent, ignore_event

_BATCH_SIZE = 64
_MAX_TOKENS = 64
_TOKENIZER_FILE = "tokenizer.json"
_PROGRESS_TASK = "Encoding captions"


@dataclass(frozen=True)
class TextEncoder:
    """A BERT-like model with mean pooling, or SigLIP. It holds no weights: `encode` loads them on its node."""

    name: str  # a hub id, or the absolute path of a directory
    revision: str | None  # the commit on the hub; None for a directory
    checksum: str

    @classmethod
    def resolve(cls, name: str, revision: str | None, setting: str) -> "TextEncoder":
        """Find or download the model `name`. `setting` is the recipe key that error messages refer to."""
        local_directory = hub.find_local_directory(name, setting)
        directory = local_directory or hub.download_model(name, revision, [_TOKENIZER_FILE], setting)
        if not (hub.has_model_files(directory) and (directory / _TOKENIZER_FILE).is_file()):
            raise CaptionryError(f"{name} requires config.json, tokenizer.json and model.safetensors. Check {setting}.")
        checksum = hub.compute_checksum(directory)
        if local_directory:
            return cls(str(local_directory), None, checksum)
        return cls(name, directory.name, checksum)

    @torch.no_grad()
    def encode(self, texts: list[str], device: torch.device, progress: Progress = ignore_event) -> Tensor:
        """Return L2-normalized embeddings on the CPU, [texts, width]."""
        network, tokenizer, is_siglip = self._load_model()
        network.to(device, select_compute_dtype("auto", device, for_training=False))
        distinct_texts = sorted(dict.fromkeys(texts), key=len)  # sorting minimizes the padding in a batch
        embedding_batches = []
        for start in range(0, len(distinct_texts), _BATCH_SIZE):
            progress(ProgressEvent(_PROGRESS_TASK, start, len(distinct_texts), "captions"))
            encodings = tokenizer.encode_batch(distinct_texts[start : start + _BATCH_SIZE])
            token_ids = torch.tensor([encoding.ids for encoding in encodings], device=device)
            if is_siglip:  # SigLIP was trained without an attention mask, and pools the last position
                embeddings = network(token_ids).pooler_output.float()
            else:
                mask = torch.tensor([encoding.attention_mask for encoding in encodings], device=device)
                hidden_states = network(token_ids, attention_mask=mask).last_hidden_state.float()
                embeddings = (hidden_states * mask[..., None]).sum(1)
            embedding_batches.append(functional.normalize(embeddings).cpu())
        progress(ProgressEvent(_PROGRESS_TASK, len(distinct_texts), len(distinct_texts), "captions"))
        indices_by_text = {text: index for index, text in enumerate(distinct_texts)}
        return torch.cat(embedding_batches)[[indices_by_text[text] for text in texts]]

    def _load_model(self) -> tuple[Any, Any, bool]:
        """Return the network, its tokenizer, and whether it is SigLIP."""
        from tokenizers import Tokenizer

        directory = Path(self.name)
        if self.revision:
            directory = hub.download_model(self.name, self.revision, [_TOKENIZER_FILE], "in the recipe")
        is_siglip = (Location.from_uri(directory) / "config.json").read_json().get("model_type") == "siglip"
        network = hub.load_transformers_model("SiglipTextModel" if is_siglip else "AutoModel", directory)
        tokenizer = Tokenizer.from_file(str(directory / _TOKENIZER_FILE))
        tokenizer.enable_truncation(_MAX_TOKENS)
        pad_id = tokenizer.padding["pad_id"] if tokenizer.padding else network.config.pad_token_id or 0
        tokenizer.enable_padding(pad_id=pad_id, length=_MAX_TOKENS if is_siglip else None)
        return network.eval(), tokenizer, is_siglip
