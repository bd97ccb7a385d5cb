"""The `store` command."""

import json
import logging
from argparse import Namespace

from captionry.utils.events import Progress
from captionry_jobs.cli import options

logger = logging.getLogger(__name__)


def add_commands(subparsers: options.Subparsers) -> None:
    parser = options.add_command(subparsers, "store", handle_store)
    options.add_store_option(parser)
    options.add_json_option(parser)
    parser.add_argument(
        "--prune", choices=("unfinished", "all"), help="delete checkpoints and temporary files, or finished work too"
    )
    parser.add_argument(
        "--older-than", type=float, default=1, metavar="DAYS", help="the minimum age for --prune (default: %(default)s)"
    )


def handle_store(arguments: Namespace, progress: Progress) -> None:
    """List the entries of the store, or prune it."""
    from captionry.storage.pruning import list_store, prune_store
    from captionry_jobs.cli import tables

    if arguments.prune:
        entries = prune_store(arguments.store, arguments.prune == "all", arguments.older_than)
        logger.info(f"Entries deleted: {len(entries):,}")
    else:
        entries = list_store(arguments.store)
    print(json.dumps(entries) if arguments.json else tables.format_store_table(entries))
