"""Validating a bundle on the driver, from its manifest and its safetensors headers, without loading weights."""

import json

from captionry.bundle.manifest import CONFIDENCE_FILE, BundleManifest, report_damage
from captionry.models import Generator, build_generator
from captionry.models.ensemble import merge_vocabularies
from captionry.storage.bundle_paths import find_bundle, find_run_directory, list_weights_files
from captionry.storage.paths import Location, PathLike
from captionry.storage.transaction import read_committed

_HEADER_LENGTH_BYTES = 8


def validate_model(bundles: list[PathLike], encoders: list[PathLike | None]) -> list[BundleManifest]:
    """Return the manifests of `bundles`. Raises `CaptionryError` if they could not be loaded as one ensemble."""
    manifests = list(map(_validate_bundle, bundles, encoders, strict=True))
    merge_vocabularies([manifest.vocabulary for manifest in manifests])  # raises if they are incompatible
    return manifests


def _validate_bundle(model: PathLike, encoder: PathLike | None) -> BundleManifest:
    """Return the manifest of `model`. Raises `CaptionryError` if its weights are damaged or do not match its recipe."""
    run_directory = find_run_directory(Location.from_uri(model))
    return read_committed(run_directory, lambda _: _validate_directory(find_bundle(model), encoder))


def _validate_directory(directory: Location, encoder: PathLike | None) -> BundleManifest:
    manifest = BundleManifest.read_directory(directory, encoder)
    with report_damage(directory):
        # On the meta device, initialization would import torch._dynamo, which takes a second.
        generator = build_generator(manifest.recipe.generator, manifest.shape, len(manifest.vocabulary))
        for file_name in list_weights_files(manifest.recipe.members):
            _validate_weights_file(directory / file_name, generator)
        if manifest.has_confidence:
            _read_tensor_shapes(directory / CONFIDENCE_FILE)
    return manifest


def _validate_weights_file(file: Location, generator: Generator) -> None:
    """Compare tensor names and parameter shapes. Buffer shapes may differ, because a generator resizes them on load."""
    shapes = _read_tensor_shapes(file)
    mismatched_names = shapes.keys() ^ generator.state_dict().keys()
    if mismatched_names:
        raise ValueError(f"{file.name}: missing or unexpected tensor {min(mismatched_names)}")
    for name, parameter in generator.named_parameters():
        expected_shape = list(parameter.shape)
        if shapes[name] != expected_shape:
            raise ValueError(f"{file.name}: expected {name} with shape {expected_shape}; got {shapes[name]}")


def _read_tensor_shapes(location: Location) -> dict[str, list[int]]:
    """Parse the header and check the file size. `safetensors.safe_open` cannot read from an object store."""
    with location.open() as file:
        file_size = file.size()
        header_length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
        data_offset = _HEADER_LENGTH_BYTES + header_length
        if data_offset > file_size:
            raise ValueError(f"{location.name} has no complete safetensors header")
        header = json.loads(file.read(header_length))
    tensors = {name: header[name] for name in header if name != "__metadata__"}
    expected_size = data_offset + max((tensor["data_offsets"][1] for tensor in tensors.values()), default=0)
    if file_size != expected_size:
        raise ValueError(f"{location.name}: expected {expected_size} bytes; got {file_size}")
    return {name: tensor["shape"] for name, tensor in tensors.items()}
