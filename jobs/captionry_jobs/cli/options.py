"""Declaring a command, and the options that several commands share."""

import argparse
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from captionry.utils.events import Progress

type Subparsers = argparse._SubParsersAction[ArgumentParser]
type Handler = Callable[[Namespace, Progress], int | None]  # returns the exit code; None means 0

MODEL_HELP = "a run's --out directory, its model directory, or starter for the shipped model"


def add_command(subparsers: Subparsers, name: str, handler: Handler) -> ArgumentParser:
    """Add the command `name`, and return its parser. The docstring of `handler` is its help text."""
    parser = subparsers.add_parser(name, help=handler.__doc__, description=handler.__doc__)
    parser.set_defaults(command=handler, command_name=name, parser=parser)
    return parser


def add_data_options(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a data set's directory, or its caption file")
    group = parser.add_argument_group("reading the data (default: detected from the files)")
    group.add_argument("--images", metavar="DIR", help="the image directory, if it is not with the captions")
    group.add_argument("--format", help="coco, karpathy, flickr, csv, jsonl, parquet, webdataset or sidecars")
    group.add_argument("--image-column", metavar="NAME")
    group.add_argument("--caption-column", metavar="NAME")
    group.add_argument("--split-column", metavar="NAME")
    group.add_argument("--group-column", metavar="NAME", help="rows with the same value here stay in one split")


def add_recipe_options(parser: ArgumentParser) -> None:
    parser.add_argument("--recipe", metavar="NAME|FILE", help="a shipped recipe or a YAML file (default: default)")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a key: mle.epochs=8")


def add_init_option(parser: ArgumentParser) -> None:
    parser.add_argument("--init", metavar="MODEL", help=f"the model to fine-tune: {MODEL_HELP}")


def add_encoder_option(parser: ArgumentParser) -> None:
    parser.add_argument("--encoder", action="append", metavar="DIR", help="load the model's encoder from DIR")


def add_json_option(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_decoding_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("decoding (default: as in the model's recipe)")
    group.add_argument("--method", choices=("beam", "greedy", "sample"))
    group.add_argument("--beam-size", type=int, metavar="N")
    group.add_argument("--length-penalty", type=float, metavar="X", help="higher gives longer captions in beam search")
    group.add_argument("--max-length", type=int, metavar="N", help="the maximum number of words")
    group.add_argument("--temperature", type=float, metavar="X", help="for sampling")
    group.add_argument("--seed", type=int, metavar="N", help="for sampling")
    group.add_argument("--rerank", action=argparse.BooleanOptionalAction, help="text-guided: try all guidance captions")


def add_store_option(parser: ArgumentParser) -> None:
    parser.add_argument("--store", metavar="URI", help="the stage store (default: $CAPTIONRY_STORE, or the cache)")


def add_cluster_options(parser: ArgumentParser) -> None:
    parser.add_argument("--address", help="a running Ray cluster (default: $RAY_ADDRESS, or start a private one)")
    add_verbose_option(parser)


def add_verbose_option(parser: ArgumentParser) -> None:
    parser.add_argument("--verbose", action="store_true", help="show Ray's logs")
