"""The `demo` command."""

from argparse import Namespace

from captionry.utils.events import Progress
from captionry_jobs.cli import options
from captionry_jobs.cli.arguments import configure_cluster


def add_commands(subparsers: options.Subparsers) -> None:
    parser = options.add_command(subparsers, "demo", handle_demo)
    options.add_verbose_option(parser)
    parser.add_argument(
        "--out", default="captionry-demo", metavar="DIR", help="the output directory (default: %(default)s)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace images, annotations and a model that differ")


def handle_demo(arguments: Namespace, progress: Progress) -> None:
    """Run the whole pipeline on drawn shapes, ending in captions over HTTP."""
    from captionry.report.schema import Report
    from captionry_jobs.cli import tables
    from captionry_jobs.demo import demo

    with configure_cluster(arguments, arguments.out) as cluster:
        report, predictions = demo(arguments.out, overwrite=arguments.overwrite, cluster=cluster, progress=progress)
    print(tables.format_run_summary(Report.model_validate(report), f"{arguments.out}/run"))
    rows = [(f"{image.colour} {image.shape}", caption) for image, caption in predictions]
    print("\n" + tables.format_table([("New image", "Caption over HTTP"), *rows], left_columns=2))
    correct_count = sum(image.is_described_by(caption) for image, caption in predictions)
    print(f"\n{correct_count} of {len(predictions)} captions name the right colour and shape.")
