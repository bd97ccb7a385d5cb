"""Resolving encoder settings to an `EncoderSpec`, which identifies the encoder in feature stores and bundles."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from captionry.config.sections import EncoderPrecision, EncoderSettings
from captionry.encoders import hub
from captionry.images.preprocessing import Preprocessing
from captionry.storage.cache_keys import compute_cache_key, get_key_fields
from captionry.storage.paths import Location, PathLike
from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import suggest_closest_name

Family = Literal["timm", "siglip", "dinov2"]

_FAMILIES_BY_MODEL_TYPE: dict[str, Family] = {
    "siglip": "siglip",
    "siglip_vision_model": "siglip",
    "dinov2": "dinov2",
    "dinov2_with_registers": "dinov2",
}


class EncoderSpec(BaseModel, frozen=True):
    """The source, content and settings of an image encoder. The field names are part of the stored formats."""

    name: str  # a hub id, or the absolute path of a directory
    revision: str | None  # the commit on the hub; None for a directory
    checksum: str  # of the weights and their configuration
    family: Family
    preprocessing: Preprocessing
    grid: int
    precision: EncoderPrecision

    @property
    def key(self) -> str:
        """The cache key of this encoder's features. It does not depend on the location of the files."""
        return compute_cache_key(get_key_fields(self, exclude={"name", "revision"}))

    def with_directory(self, directory: PathLike) -> "EncoderSpec":
        """Return a spec of the same encoder that reads its files from `directory`."""
        return self.model_copy(update={"name": str(Path(directory).expanduser().resolve()), "revision": None})

    def fetch_directory(self) -> Path:
        """Return the local directory of the encoder's files, after downloading them or verifying their checksum."""
        if self.revision:
            return _download_encoder(self.name, self.revision)
        directory = Path(self.name)
        if not hub.has_model_files(directory) or hub.compute_checksum(directory) != self.checksum:
            raise CaptionryError(
                f"{directory} does not hold the encoder that this model was trained with. "
                "Pass the correct directory with --encoder."
            )
        return directory


def resolve_encoder(settings: EncoderSettings) -> EncoderSpec:
    """Find or download the encoder that `settings` names, and validate `settings` against it."""
    directory = hub.find_local_directory(settings.name, "encoder.name")
    if directory:
        name = str(directory)
        revision = None
    else:
        name = settings.name if "/" in settings.name else _get_timm_hub_id(settings.name)
        directory = _download_encoder(name, settings.revision)
        revision = directory.name  # the hub's cache names each snapshot by its commit
    if not hub.has_model_files(directory):
        raise CaptionryError(f"The encoder {name} requires config.json and model.safetensors in {directory}.")
    family, preprocessing = _read_model_config(name, Location.from_uri(directory))
    input_size = max(preprocessing.size)
    if settings.resize:
        if settings.resize < input_size:
            raise CaptionryError(
                f"encoder.resize must be at least {input_size}, the input size of {name}; got {settings.resize}."
            )
        preprocessing = preprocessing.model_copy(update={"resize": (settings.resize,) * 2, "keep_aspect": False})
    if settings.views > 1 and preprocessing.resize == preprocessing.size and not preprocessing.keep_aspect:
        raise CaptionryError(
            f"encoder.views={settings.views} requires encoder.resize > {input_size}, the input size of {name}; "
            f"got {max(preprocessing.resize)}. Otherwise every view is the same crop."
        )
    return EncoderSpec(
        name=name,
        revision=revision,
        checksum=hub.compute_checksum(directory),
        family=family,
        preprocessing=preprocessing,
        grid=settings.grid,
        precision=settings.precision,
    )


def _read_model_config(name: str, directory: Location) -> tuple[Family, Preprocessing]:
    config = (directory / "config.json").read_json()
    if "pretrained_cfg" in config:
        return "timm", Preprocessing.from_timm(config["pretrained_cfg"])
    if config.get("model_type") not in _FAMILIES_BY_MODEL_TYPE:
        raise CaptionryError(
            f"The encoder {name} has the unsupported model_type '{config.get('model_type')}'. "
            "Choose a timm model, a fixed-resolution SigLIP or a DINOv2."
        )
    processor_file = directory / "preprocessor_config.json"
    if not processor_file.is_file():
        raise CaptionryError(f"The encoder {name} lacks {processor_file.name}. Save its image processor there too.")
    return _FAMILIES_BY_MODEL_TYPE[config["model_type"]], Preprocessing.from_transformers(processor_file.read_json())


def _get_timm_hub_id(name: str) -> str:
    import timm

    pretrained_names = timm.list_pretrained()
    if name not in pretrained_names and not timm.is_model_pretrained(name):
        hint = suggest_closest_name(
            name, pretrained_names, fallback="Expected a timm name, a hub id (owner/name) or a directory."
        )
        raise CaptionryError(f"There is no encoder '{name}'. {hint}")
    config = timm.models.get_pretrained_cfg(name)
    if not (config and config.hf_hub_id):
        raise CaptionryError(f"The hub has no weights for '{name}'. Set encoder.name to a directory with its files.")
    return config.hf_hub_id


def _download_encoder(name: str, revision: str | None) -> Path:
    setting = "encoder.name in a recipe, --encoder with a trained model"
    return hub.download_model(name, revision, ["preprocessor_config.json"], setting)
