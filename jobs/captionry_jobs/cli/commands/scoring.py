"""The `evaluate`, `score`, `compare` and `runs` commands."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from captionry.utils.events import Progress
from captionry_jobs.cli import options
from captionry_jobs.cli.arguments import (
    configure_cluster,
    get_decoding_options,
    get_reader_options,
    load_data_and_text_settings,
)

_SPLITS = ("train", "val", "test", "all")


def add_commands(subparsers: options.Subparsers) -> None:
    parser = options.add_command(subparsers, "evaluate", handle_evaluate)
    options.add_data_options(parser)
    options.add_encoder_option(parser)
    _add_scoring_options(parser)
    options.add_decoding_options(parser)
    options.add_store_option(parser)
    options.add_cluster_options(parser)
    parser.add_argument("--model", action="append", required=True, help=f"{options.MODEL_HELP}; repeat for an ensemble")
    parser.add_argument("--output", metavar="FILE", help="the file for the predictions (default: in the store)")
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    parser.add_argument("--retrieval", action="store_true", help="--details, and SigLIP's caption-to-image recall")

    parser = options.add_command(subparsers, "score", handle_score)
    parser.add_argument("results", metavar="RESULTS", help="captions in COCO's results format")
    options.add_data_options(parser)
    _add_scoring_options(parser)
    options.add_recipe_options(parser)
    parser.add_argument("--partial", action="store_true", help="score only the images that RESULTS has")

    parser = options.add_command(subparsers, "compare", handle_compare)
    parser.add_argument("first", metavar="FIRST", help="a run's --out directory, or a results file")
    parser.add_argument("second", metavar="SECOND", help="another, whose gain over the first is tested")
    options.add_data_options(parser)
    options.add_json_option(parser)
    options.add_recipe_options(parser)
    parser.add_argument("--split", choices=_SPLITS, default="val", help="(default: %(default)s)")
    parser.add_argument("--partial", action="store_true", help="compare only the images that both have")

    parser = options.add_command(subparsers, "runs", handle_runs)
    options.add_json_option(parser)
    parser.add_argument("directories", nargs="+", metavar="DIR", help="runs, or directories that contain runs")


def _add_scoring_options(parser: ArgumentParser) -> None:
    parser.add_argument("--split", choices=_SPLITS, default="test", help="(default: %(default)s)")
    parser.add_argument("--no-meteor", dest="meteor", action="store_false", help="skip METEOR, which is slow")
    parser.add_argument(
        "--details", action="store_true", help="add intervals, the human baseline and caption statistics"
    )
    parser.add_argument(
        "--sentence-bleu", type=int, choices=range(8), metavar="0-7", help="add it, with this smoothing method of NLTK"
    )
    options.add_json_option(parser)


def handle_evaluate(arguments: Namespace, progress: Progress) -> None:
    """Caption a split with a model or an ensemble, and score it."""
    from captionry_jobs.evaluate import evaluate

    with configure_cluster(arguments) as cluster:
        scores = evaluate(
            arguments.data,
            arguments.model,
            split=arguments.split,
            images=arguments.images,
            reading=get_reader_options(arguments),
            encoder=arguments.encoder,
            decoding=get_decoding_options(arguments),
            output=arguments.output,
            overwrite=arguments.overwrite,
            meteor=arguments.meteor,
            details=arguments.details,
            retrieval=arguments.retrieval,
            smoothing=arguments.sentence_bleu,
            store=arguments.store,
            cluster=cluster,
            progress=progress,
        )
    _print_scores(arguments, scores)


def handle_score(arguments: Namespace, progress: Progress) -> None:
    """Score a file of captions in COCO's results format."""
    from captionry_jobs.score import score

    data_settings, _ = load_data_and_text_settings(arguments)
    scores = score(
        arguments.results,
        arguments.data,
        split=arguments.split,
        settings=data_settings,
        images=arguments.images,
        partial=arguments.partial,
        meteor=arguments.meteor,
        details=arguments.details,
        smoothing=arguments.sentence_bleu,
        progress=progress,
    )
    _print_scores(arguments, scores)


def handle_compare(arguments: Namespace, progress: Progress) -> None:
    """Test whether two runs, or results files, differ significantly."""
    from captionry.report.schema import PairedTest
    from captionry_jobs.cli import tables
    from captionry_jobs.score import compare

    data_settings = None
    if arguments.recipe or arguments.set or get_reader_options(arguments):
        data_settings, _ = load_data_and_text_settings(arguments)
    results = compare(
        arguments.first,
        arguments.second,
        arguments.data,
        split=arguments.split,
        settings=data_settings,
        images=arguments.images,
        partial=arguments.partial,
        progress=progress,
    )
    if arguments.json:
        print(json.dumps(results))
    else:
        print(tables.format_comparison({name: PairedTest.model_validate(result) for name, result in results.items()}))


def handle_runs(arguments: Namespace, progress: Progress) -> None:
    """Show finished runs side by side, the best on validation first."""
    from captionry.report.runs import list_runs
    from captionry_jobs.cli import tables

    summaries = list_runs(arguments.directories)
    if arguments.json:
        print(json.dumps([summary.to_dict() for summary in summaries], ensure_ascii=False))
    else:
        print(tables.format_run_table(summaries))


def _print_scores(arguments: Namespace, scores: dict[str, Any]) -> None:
    from captionry_jobs.cli import tables

    if arguments.json:
        print(json.dumps(scores, ensure_ascii=False))
    else:
        print(tables.format_evaluation(arguments.split, scores))
