"""The metadata of a bundle, read without building a model or deserializing its weights."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from safetensors import SafetensorError

from captionry import starter
from captionry.config.yaml_loader import parse_yaml
from captionry.data.training_images import TrainingImages
from captionry.encoders.features import FeatureShape
from captionry.encoders.spec import EncoderSpec
from captionry.recipe import Recipe
from captionry.storage.bundle_paths import MANIFEST, find_bundle, find_run_directory, list_weights_files
from captionry.storage.cache_keys import compute_cache_key
from captionry.storage.format_versions import check_format
from captionry.storage.paths import Location, PathLike
from captionry.storage.transaction import read_committed
from captionry.text.lexicon import get_vocabulary_class
from captionry.text.vocabulary import Vocabulary
from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import get_first_line

FORMAT_VERSION = 2  # version 2 allows a text-guided index without captions
RECIPE_FILE = "recipe.yaml"
VOCABULARY_FILE = "vocabulary.json"
CONFIDENCE_FILE = "confidence.safetensors"
TRAINING_IMAGES_FILE = "training-images.bin"

_HASH_CHUNK_BYTES = 2**24

FileReader = Callable[[str], bytes]  # maps the name of a file in a bundle to its content


@dataclass(frozen=True)
class BundleManifest:
    """Everything in a bundle except its tensors, which are represented by checksums."""

    directory: Location
    recipe: Recipe
    vocabulary: Vocabulary
    encoder: EncoderSpec
    shape: FeatureShape
    scores: dict[str, Any]  # by split
    training_images: TrainingImages
    checksum: str  # of the weights, the vocabulary, the recipe and the encoder
    confidence_checksum: str | None  # None if the model is not calibrated

    @property
    def has_confidence(self) -> bool:
        return self.confidence_checksum is not None

    @classmethod
    def read(cls, model: PathLike, encoder: PathLike | None = None) -> "BundleManifest":
        """Read the bundle or run `model`. The directory `encoder` replaces the hub as the encoder's source."""
        return read_bundle(model, lambda directory: cls.read_directory(directory, encoder))

    @classmethod
    def read_directory(
        cls, directory: Location, encoder: PathLike | None = None, read_file: FileReader | None = None
    ) -> "BundleManifest":
        """Read the bundle in `directory`. Tensor files are hashed through `read_file`, or else streamed."""
        with report_damage(directory):
            document = (directory / MANIFEST).read_json()
            check_format(document["format_version"], FORMAT_VERSION, str(directory))
            recipe_file = directory / RECIPE_FILE
            recipe_text = recipe_file.read_text()
            recipe = Recipe.parse(parse_yaml(recipe_text, str(recipe_file)), str(recipe_file))
            vocabulary = get_vocabulary_class(recipe.text)((directory / VOCABULARY_FILE).read_json())
            encoder_spec = EncoderSpec.model_validate(document["encoder"])
            weights_digest = _hash_files(directory, list_weights_files(recipe.members), read_file)
            confidence_checksum = None
            if document.get("has_confidence", False):
                confidence_checksum = _hash_files(directory, [CONFIDENCE_FILE], read_file)
            return cls(
                directory=directory,
                recipe=recipe,
                vocabulary=vocabulary,
                encoder=encoder_spec.with_directory(encoder) if encoder else encoder_spec,
                shape=FeatureShape(**document["features"]),
                scores=document["scores"],
                training_images=_read_training_images(directory, document),
                checksum=compute_cache_key(weights_digest, vocabulary.words, recipe_text, document["encoder"]),
                confidence_checksum=confidence_checksum,
            )


def read_bundle[Result](model: PathLike, read: Callable[[Location], Result]) -> Result:
    """Call `read` with the bundle directory of `model`, and again whenever a run replaced it during the call."""
    run_directory = find_run_directory(Location.from_uri(model))
    return read_committed(run_directory, lambda _: read(find_bundle(model)))


def list_bundle_files(member_count: int) -> list[str]:
    """Return the name of every file that loading reads. The last two files are optional."""
    weights_files = list_weights_files(member_count)
    return [MANIFEST, RECIPE_FILE, VOCABULARY_FILE, *weights_files, CONFIDENCE_FILE, TRAINING_IMAGES_FILE]


@contextlib.contextmanager
def report_damage(directory: Location) -> Iterator[None]:
    """Convert an error from reading the files of the bundle in `directory` to a `CaptionryError`."""
    try:
        yield
    except (OSError, KeyError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        cause = get_first_line(error)
        raise CaptionryError(f"The model in {directory} is incomplete or damaged ({cause}). Copy it again.") from error


def _hash_files(directory: Location, names: Sequence[str], read_file: FileReader | None) -> str:
    digest = hashlib.sha256()
    for name in names:
        if read_file:
            digest.update(read_file(name))
            continue
        with (directory / name).open() as file:
            while chunk := file.read(_HASH_CHUNK_BYTES):
                digest.update(chunk)
    return digest.hexdigest()


def _read_training_images(directory: Location, document: dict[str, Any]) -> TrainingImages:
    description = document.get("training_images")
    if description is None:
        return TrainingImages.create_unknown()
    record = TrainingImages.from_bytes((directory / TRAINING_IMAGES_FILE).read_bytes(), description["is_complete"])
    if len(record.hashes) != description["count"]:
        raise ValueError(f"{TRAINING_IMAGES_FILE} has {len(record.hashes)} hashes; expected {description['count']}")
    return record


def copy_bundle(model: str, member_count: int, target_directory: Location) -> str:
    """Copy the files of `model` to `target_directory`, and return the path to load the copy from.

    The starter is not copied, because every node has it installed.
    """
    if model == starter.NAME:
        return model

    def copy_files(source_directory: Location) -> None:
        for name in list_bundle_files(member_count):
            if (source_directory / name).is_file():
                (target_directory / name).write_bytes((source_directory / name).read_bytes())

    read_bundle(model, copy_files)
    return str(target_directory)
