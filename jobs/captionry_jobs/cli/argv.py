"""Converting parsed arguments back to a command line, for a job that runs in another working directory."""

import os
from argparse import Namespace
from typing import Any

from captionry import starter

_MODEL_ARGUMENTS = {"model", "init"}
_PATH_ARGUMENTS = _MODEL_ARGUMENTS | {
    "data",
    "images",
    "out",
    "output",
    "store",
    "encoder",
    "paths",
    "results",
    "first",
    "second",
    "directories",
}


def build_argv(arguments: Namespace) -> list[str]:
    """Return a command line that parses to `arguments`, with every local path made absolute."""
    positionals = []
    options = []
    for action in arguments.parser._actions:  # argparse has no public way to list a parser's arguments
        value = getattr(arguments, action.dest, action.default)
        if value is None or (value == action.default and action.dest not in _PATH_ARGUMENTS):
            continue
        if action.nargs == 0:
            # The negative form of a flag, such as --no-rerank, is its last option string.
            options.append(action.option_strings[0 if value else -1])
            continue
        items = value if isinstance(value, list) else [value]
        texts = [_format_value(action.dest, item) for item in items]
        if action.option_strings:
            options += [f"{action.option_strings[0]}={text}" for text in texts]
        else:
            positionals += texts
    return [arguments.command_name, *positionals, *options]


def _format_value(name: str, value: Any) -> str:
    is_starter = name in _MODEL_ARGUMENTS and value == starter.NAME
    if name in _PATH_ARGUMENTS and "://" not in value and not is_starter:
        return os.path.abspath(os.path.expanduser(value))
    return str(value)
