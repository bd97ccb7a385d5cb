"""Resolving a Hugging Face Hub id or a directory name to the local files of a pretrained model."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from captionry.storage.cache_keys import compute_cache_key
from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import get_first_line

logger = logging.getLogger(__name__)

_WEIGHTS_PATTERN = "model*.safetensors"


def download_model(name: str, revision: str | None, extra_files: Sequence[str], setting: str) -> Path:
    """Return the snapshot directory of the hub model `name`, with `extra_files` as well as the weights.

    A cached snapshot is preferred: it works offline, and a new upload does not invalidate stored features. For error
    messages, `setting` names the setting that accepts a directory instead.
    """
    from huggingface_hub import snapshot_download

    patterns = ["config.json", _WEIGHTS_PATTERN, "model.safetensors.index.json", *extra_files]
    with contextlib.suppress(OSError, ValueError):  # the snapshot is not cached
        cached = Path(snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=True))
        lacks_tokenizer = "tokenizer.json" in extra_files and not (cached / "tokenizer.json").is_file()
        if has_model_files(cached) and not lacks_tokenizer:
            return cached
    logger.info(f"Downloading the encoder {name}")
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the errors of huggingface_hub, and of whichever HTTP library it uses
        cause = get_first_line(error.__cause__ or error)
        raise CaptionryError(
            f"Cannot download the encoder {name} ({cause}). Check the name and the network, or specify a directory "
            f"with its files ({setting})."
        ) from error


def find_local_directory(name: str, setting: str) -> Path | None:
    """Return the directory that `name` refers to, or None if `name` is a hub id."""
    directory = Path(name).expanduser()
    if directory.is_dir():
        return directory.resolve()
    if directory.is_absolute() or name.startswith("."):
        raise CaptionryError(f"There is no encoder directory {directory}. Check {setting}.")
    return None


def has_model_files(directory: Path) -> bool:
    return (directory / "config.json").is_file() and any(directory.glob(_WEIGHTS_PATTERN))


def compute_checksum(directory: Path) -> str:
    """Hash the configuration and the weights of the model in `directory`."""
    digests = []
    for file in [directory / "config.json", *sorted(directory.glob(_WEIGHTS_PATTERN))]:
        status = file.stat()
        digests.append(_hash_file(file, status.st_size, status.st_ctime_ns))
    return compute_cache_key(digests)


def load_transformers_model(class_name: str, directory: Path) -> Any:
    """Load `directory` with the transformers class `class_name`. Raise if any weight is missing."""
    import transformers

    # When one tower of a two-tower model is loaded, transformers logs every weight of the other as unused.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    network, loading_info = getattr(transformers, class_name).from_pretrained(directory, output_loading_info=True)
    if loading_info["missing_keys"]:
        raise CaptionryError(f"The encoder in {directory} lacks weights such as {min(loading_info['missing_keys'])}.")
    return network


@functools.cache
def _hash_file(path: Path, size: int, ctime_ns: int) -> str:
    """`size` and `ctime_ns` are used only as cache keys, so that a changed file is hashed again."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
