"""The parser of the `captionry` command."""

from argparse import ArgumentParser

from captionry import __version__
from captionry_jobs.cli.commands import data, demo, inference, jobs, scoring, store, training


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="captionry", description="Train, evaluate and serve image-captioning models.")
    parser.add_argument("--version", action="version", version=f"captionry {__version__}", help="print the version")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    demo.add_commands(subparsers)
    data.add_commands(subparsers)
    training.add_commands(subparsers)
    scoring.add_commands(subparsers)
    inference.add_commands(subparsers)
    jobs.add_commands(subparsers, parser)
    store.add_commands(subparsers)
    return parser
