"""Converting parsed arguments to the objects that jobs take. Slow imports are deferred, to keep `--help` fast."""

import contextlib
import sys
import tempfile
import traceback
import uuid
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from captionry.config.sections import DataSettings, TextSettings
    from captionry.recipe import Recipe
    from captionry.search.settings import Search
    from captionry_jobs.runtime.cluster import Cluster

_READER_OPTIONS = ("format", "image_column", "caption_column", "split_column", "group_column")


def load_recipe_option(arguments: Namespace) -> Recipe:
    """Return the recipe of --recipe, with the overrides of --set, the reader options and --init."""
    from captionry.recipe import load_recipe, parse_overrides

    overrides = parse_overrides(arguments.set)
    overrides |= {f"data.{key}": value for key, value in get_reader_options(arguments).items()}
    overrides |= _get_specified_options(arguments, ["init"])
    return load_recipe(arguments.recipe or "default", overrides)


def load_search_option(arguments: Namespace) -> Search:
    """Return the search of --search, with the overrides of the options that are named after its fields."""
    from captionry.search.settings import Search, load_search

    return load_search(arguments.search, _get_specified_options(arguments, Search.model_fields))


def list_config_files(arguments: Namespace) -> list[Path]:
    """Return the files that `load_recipe_option` and `load_search_option` read."""
    from captionry.config import yaml_files
    from captionry.inference.input_files import list_recipe_files

    files = list(list_recipe_files(arguments.recipe or "default"))
    if hasattr(arguments, "search"):
        files.append(yaml_files.find_config_file("search", arguments.search))
    return files


def load_data_and_text_settings(arguments: Namespace) -> tuple[DataSettings, TextSettings]:
    """Return the two sections that reading needs. A whole recipe is loaded only with --recipe or --set."""
    from captionry.config.sections import DataSettings, TextSettings

    if arguments.recipe or arguments.set:
        recipe = load_recipe_option(arguments)
        return recipe.data, recipe.text
    return DataSettings.parse(get_reader_options(arguments), "Options"), TextSettings()


def get_reader_options(arguments: Namespace) -> dict[str, str | None]:
    """Return the specified reader options. An empty string becomes None, which unsets a recipe's or model's value."""
    return {key: value or None for key, value in _get_specified_options(arguments, _READER_OPTIONS).items()}


def get_decoding_options(arguments: Namespace) -> dict[str, Any]:
    from captionry.config.sections import CaptionOptions

    return _get_specified_options(arguments, CaptionOptions.model_fields)


def _get_specified_options(arguments: Namespace, names: Iterable[str]) -> dict[str, Any]:
    values = {name: getattr(arguments, name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


@contextlib.contextmanager
def configure_cluster(arguments: Namespace, output_directory: str | None = None) -> Iterator[Cluster]:
    """Yield the `Cluster` of --address and --verbose, without connecting to it.

    Ray logs to `output_directory` if that is local, or else to a temporary file that is kept if the command fails.
    """
    from captionry_jobs.runtime.cluster import Cluster

    if output_directory and "://" not in output_directory:
        log_file = Path(output_directory).expanduser() / "ray.log"
        is_temporary = False
    else:
        log_file = Path(tempfile.gettempdir()) / f"captionry-{uuid.uuid4().hex[:12]}.log"
        is_temporary = True
    try:
        yield Cluster(getattr(arguments, "address", "local"), None if arguments.verbose else log_file)
    except Exception:
        if log_file.is_file():
            with contextlib.suppress(OSError), log_file.open("a") as stream:
                traceback.print_exc(file=stream)
            print(f"Ray's log is in {log_file}", file=sys.stderr)
        raise
    if is_temporary:
        log_file.unlink(missing_ok=True)
