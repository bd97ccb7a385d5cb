"""Finding the directory and the files of a bundle."""

import contextlib

from captionry import starter
from captionry.storage.paths import Location, PathLike
from captionry.storage.transaction import RUN_MARKER, resolve_committed
from captionry.utils.errors import CaptionryError, StorageError

MANIFEST = "bundle.json"


def list_weights_files(member_count: int) -> list[str]:
    return ["weights.safetensors", *(f"weights-{number}.safetensors" for number in range(2, member_count + 1))]


def find_run_directory(model: Location) -> Location:
    """Return the parent of `model` if `model` is the bundle of a run, and otherwise `model`."""
    with contextlib.suppress(OSError, StorageError):  # credentials may give access to the bundle alone
        if model.name == "model" and not (model / RUN_MARKER).is_file() and (model.parent / RUN_MARKER).is_file():
            return model.parent
    return model


def find_bundle(path: PathLike) -> Location:
    """Return the bundle directory for `path`, which is a bundle, a run directory, or the starter model's name."""
    model = Location.from_uri(path)
    run_directory = find_run_directory(model)
    results = resolve_committed(run_directory)
    candidates = [results, results / "model"] if run_directory is model else [results / "model"]
    bundle = None
    if results.is_directory():
        bundle = next((candidate for candidate in candidates if (candidate / MANIFEST).is_file()), None)
    if path == starter.NAME and bundle:
        raise CaptionryError(f"'{path}' names both the starter model and {model}. For the latter, use ./{path}.")
    if path == starter.NAME:
        return Location.from_uri(starter.DIRECTORY)
    if not bundle:
        raise CaptionryError(
            f"There is no model in {model}. Expected the --out directory of a finished run, or a bundle."
        )
    return bundle


def resolve_model_name(model: PathLike) -> str:
    """Return a name for `model` that does not depend on the working directory."""
    return starter.NAME if model == starter.NAME else str(Location.from_uri(model))
