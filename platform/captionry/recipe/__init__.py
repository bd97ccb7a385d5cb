"""A recipe describes one run: typed YAML that may extend another recipe. Nothing here imports PyTorch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from captionry.config import yaml_files
from captionry.config.yaml_loader import parse_yaml
from captionry.recipe import phases  # registering a phase can add a section to `Recipe`
from captionry.recipe.overrides import apply_overrides, merge_values, parse_overrides
from captionry.recipe.schema import Recipe
from captionry.storage.bundle_paths import MANIFEST, find_bundle, resolve_model_name
from captionry.storage.paths import PathLike
from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import get_first_line

__all__ = ["Recipe", "load_recipe", "parse_overrides", "phases"]


def load_recipe(source: PathLike = "default", overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Load a shipped recipe by name, or a YAML file. `overrides` has dotted keys, as in `{"gan.lambda": 0.3}`."""
    values = _read_recipe_values(str(source), Path(), ())
    values = apply_overrides(values, overrides or {})
    initial_model = values.get("init")
    if isinstance(initial_model, str) and initial_model:
        values = merge_values(_read_architecture_values(initial_model), values)
        values["init"] = resolve_model_name(initial_model)
    return Recipe.parse(values, f"Recipe {source}")


def _read_recipe_values(source: str, directory: Path, child_files: tuple[Path, ...]) -> dict[str, Any]:
    """Read a recipe and those that it extends. `child_files` is the chain of recipes that extend this one."""
    file = yaml_files.find_config_file("recipe", source, directory)
    if file in child_files:
        raise CaptionryError(f"The recipe {file} extends itself. Remove one 'extends' key from the cycle.")
    values = yaml_files.read_config_file(file)
    parent = values.pop("extends", None)
    if not parent:
        return values
    parent_values = _read_recipe_values(str(parent), file.parent, (*child_files, file))
    return merge_values(parent_values, values)


def _read_architecture_values(model: str) -> dict[str, Any]:
    """Return the encoder, generator and vocabulary settings of `model`, which are the defaults for fine-tuning it."""
    directory = find_bundle(model)
    recipe_file = directory / "recipe.yaml"
    try:
        recipe = Recipe.parse(parse_yaml(recipe_file.read_text(), str(recipe_file)), str(recipe_file))
        encoder = (directory / MANIFEST).read_json()["encoder"]
        pinned_encoder = {"name": encoder["name"], "revision": encoder["revision"]}
    except (OSError, KeyError, TypeError) as error:
        cause = get_first_line(error)
        raise CaptionryError(f"The model in {directory} is incomplete or damaged ({cause}). Copy it again.") from error
    values = recipe.model_dump(include={"encoder": True, "generator": True, "text": {"vocabulary"}})
    values["encoder"] |= pinned_encoder
    return values
