"""Lookup of shipped and user-provided YAML files. `kind` is "recipe" or "search"."""

from importlib import resources
from pathlib import Path
from typing import Any

from captionry.config.yaml_loader import parse_yaml
from captionry.storage.paths import Location
from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import suggest_closest_name

_DIRECTORY_BY_KIND = {"recipe": "recipes", "search": "searches"}


def list_shipped_files(kind: str) -> dict[str, Path]:
    """Return the shipped files of `kind`, by name."""
    directory = Path(str(resources.files("captionry_configs"))) / _DIRECTORY_BY_KIND[kind]
    return {file.stem: file for file in sorted(directory.glob("*.yaml"))}


def find_config_file(kind: str, source: str, directory: Path = Path()) -> Path:
    """Return the absolute path of `source`, which is a shipped name or a path relative to `directory`."""
    shipped_files = list_shipped_files(kind)
    try:
        file = (shipped_files.get(source) or directory / Path(source).expanduser()).resolve()
    except (ValueError, RuntimeError) as error:  # a NUL character, or `~name` of an unknown user
        raise CaptionryError(f"{source!r} is not a valid path of a {kind} file ({error}).") from error
    if not file.is_file():
        suggestion = suggest_closest_name(source, shipped_files)
        raise CaptionryError(f"There is no {kind} or {kind} file '{source}'. {suggestion}")
    return file


def read_config_file(file: Path) -> dict[str, Any]:
    return parse_yaml(Location.from_uri(file).read_text(), str(file))
