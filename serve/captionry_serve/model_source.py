"""The reference to a model that the driver sends to replicas: paths and a version. Only replicas load the weights."""

from collections.abc import Iterator
from typing import NamedTuple, Self

from captionry.bundle import Bundle
from captionry.inference.ensemble import Ensemble, expand_encoder_directories, to_path_list
from captionry.storage.cache_keys import compute_cache_key
from captionry.storage.paths import PathLike
from captionry.utils.errors import CaptionryError
from captionry_serve.bundle_validation import validate_model
from captionry_serve.settings import ServerSettings

_VERSION_LENGTH = 12


class Source(NamedTuple):
    bundles: list[PathLike]  # several form an ensemble
    encoders: list[PathLike | None]  # for each bundle, a directory that replaces the hub
    version: str  # `Ensemble.version` at deployment

    @classmethod
    def from_bundles(cls, bundles: list[PathLike], encoders: list[PathLike | None]) -> Self:
        """Validate the bundles and record their version. Raises `CaptionryError` if a replica could not load one."""
        manifests = validate_model(bundles, encoders)
        version = compute_cache_key([manifest.checksum for manifest in manifests])[:_VERSION_LENGTH]
        return cls(bundles, encoders, version)

    def load_model(self) -> Ensemble:
        """Load the weights. Changed files raise `CaptionryError`, because replicas would serve different models."""
        model = Ensemble(list(map(Bundle.load, self.bundles, self.encoders, strict=True)))
        if model.version != self.version:
            raise CaptionryError(
                f"{self.bundles[0]} has changed since it was deployed: expected version {self.version}; "
                f"got {model.version}. Deploy it again."
            )
        return model


def iterate_model_paths(settings: ServerSettings) -> Iterator[tuple[str, list[PathLike], list[PathLike | None]]]:
    """Yield each model's name, its bundles, and the encoder directory of each bundle."""
    bundles_by_name = {name: to_path_list(paths) for name, paths in settings.models.items()}
    bundle_count = sum(map(len, bundles_by_name.values()))
    encoder_directories = iter(expand_encoder_directories(settings.encoders, bundle_count))
    for name, bundles in bundles_by_name.items():
        yield name, bundles, [next(encoder_directories) for _ in bundles]
