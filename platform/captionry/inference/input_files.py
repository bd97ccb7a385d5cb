"""The files that a command reads, which no output may replace. Every listing is lazy."""

import posixpath
from collections.abc import Iterator
from pathlib import Path

from captionry.config import yaml_files
from captionry.data import Dataset
from captionry.data.image_lookup import Listing
from captionry.encoders.spec import EncoderSpec
from captionry.images import archives
from captionry.inference.model_spec import ModelSpec
from captionry.storage.bundle_paths import find_bundle
from captionry.storage.paths import Location, PathLike


def list_dataset_files(dataset: Dataset) -> Iterator[Location]:
    """Yield the images, and either every file of the data directory or the caption file and its split lists."""
    source = dataset.source
    if source.is_directory():
        yield from (source / name for name in Listing(source))
    else:
        yield source
        yield from (file for file in list_directory_files(source.parent) if file.name.endswith(".txt"))
    for path in dataset.examples.iterate_column("path"):
        yield archives.get_container_file(dataset.image_root.with_path(path))
    for skipped in dataset.skipped:
        yield dataset.image_root.with_path(posixpath.join(dataset.image_root.path, skipped.image))


def list_model_files(model: PathLike) -> Iterator[Location]:
    yield from list_directory_files(find_bundle(model))


def list_model_spec_files(model_spec: ModelSpec) -> Iterator[Location]:
    """Yield the files of every bundle and encoder of `model_spec`."""
    for bundle in model_spec.bundles:
        yield from list_model_files(bundle.path)
    for encoder in model_spec.encoders:
        yield from list_encoder_files(encoder)


def list_encoder_files(encoder: EncoderSpec) -> Iterator[Location]:
    """Yield the files of an encoder that is read from a directory."""
    if encoder.revision is None:
        yield from list_directory_files(Location.from_uri(encoder.name))


def list_recipe_files(source: str) -> Iterator[Path]:
    """Yield the file of the recipe `source`, and those that it extends. `source` must be a valid recipe."""
    file = yaml_files.find_config_file("recipe", source)
    yield file
    while parent := yaml_files.read_config_file(file).get("extends"):
        file = yaml_files.find_config_file("recipe", str(parent), file.parent)
        yield file


def list_directory_files(directory: Location) -> Iterator[Location]:
    for name, _ in directory.walk(recursive=False):
        yield directory / name
