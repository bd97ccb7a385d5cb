"""The `inspect` and `extract` commands."""

import json
import logging
from argparse import Namespace

from captionry.utils.events import Progress
from captionry.utils.formatting import format_count
from captionry_jobs.cli import options
from captionry_jobs.cli.arguments import configure_cluster, load_data_and_text_settings, load_recipe_option

logger = logging.getLogger(__name__)


def add_commands(subparsers: options.Subparsers) -> None:
    parser = options.add_command(subparsers, "inspect", handle_inspect)
    options.add_data_options(parser)
    options.add_recipe_options(parser)
    options.add_json_option(parser)
    parser.add_argument("--rows", action="store_true", help="print the table as JSON Lines")

    parser = options.add_command(subparsers, "extract", handle_extract)
    options.add_data_options(parser)
    options.add_recipe_options(parser)
    options.add_init_option(parser)
    options.add_store_option(parser)
    options.add_cluster_options(parser)


def handle_inspect(arguments: Namespace, progress: Progress) -> None:
    """Show a data set's splits and vocabulary, and what is skipped and why."""
    from captionry.data import read_dataset
    from captionry.data.check import find_unreadable_images
    from captionry.data.duplicates import find_cross_split_links
    from captionry.text.lexicon import Lexicon
    from captionry_jobs.cli import tables

    data_settings, text_settings = load_data_and_text_settings(arguments)
    dataset = read_dataset(arguments.data, data_settings, arguments.images)
    dataset = dataset.drop_images(find_unreadable_images(dataset.examples, dataset.image_root, progress))
    summary = dataset.summarize() | {"across_splits": find_cross_split_links(dataset.examples, dataset.image_root)}
    if arguments.rows:
        for example in dataset.examples:
            row = {"image": example.image, "captions": example.captions, "split": example.split}
            print(json.dumps(row, ensure_ascii=False))
        for line in tables.list_dataset_notes(summary):
            logger.info(line)
    else:
        if dataset.split("train"):
            summary["vocabulary"] = Lexicon.build(dataset.iterate_training_captions(), text_settings).summary
        print(json.dumps(summary, ensure_ascii=False) if arguments.json else tables.format_dataset_summary(summary))
    dataset.require_usable(data_settings)


def handle_extract(arguments: Namespace, progress: Progress) -> None:
    """Put a data set's image features in the store."""
    from captionry_jobs.extract import extract

    with configure_cluster(arguments) as cluster:
        result = extract(
            arguments.data,
            recipe=load_recipe_option(arguments),
            images=arguments.images,
            store=arguments.store,
            cluster=cluster,
            progress=progress,
        )
    images = format_count(len(result.dataset.examples), "image")
    print(f"Features of {images} ({result.computed:,} new) are in {result.index.directory}")
