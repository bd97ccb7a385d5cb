"""The `run` and `tune` commands."""

from argparse import ArgumentParser, Namespace

from captionry.utils.events import Progress
from captionry_jobs.cli import options
from captionry_jobs.cli.arguments import configure_cluster, list_config_files, load_recipe_option, load_search_option


def add_commands(subparsers: options.Subparsers) -> None:
    parser = options.add_command(subparsers, "run", handle_run)
    _add_training_options(parser)

    parser = options.add_command(subparsers, "tune", handle_tune)
    _add_training_options(parser)
    parser.add_argument(
        "--search", default="lambda", metavar="NAME|FILE", help="lambda (the default), mle, encoders, or YAML"
    )
    parser.add_argument(
        "--trials", type=int, metavar="N", help="the maximum trial count (default: 12, or a whole grid)"
    )
    parser.add_argument("--minutes", type=float, metavar="X", help="the time limit for trials")
    parser.add_argument("--objective", metavar="METRIC", help="the validation metric to optimize (default: CIDEr)")
    parser.add_argument("--goal", choices=("max", "min"), help="(default: inferred from the objective)")
    parser.add_argument("--sampler", choices=("optuna", "random", "grid"))
    parser.add_argument(
        "--concurrent", type=int, metavar="N", help="the maximum concurrent trials (default: as many as fit, up to 16)"
    )
    parser.add_argument("--trials-per-gpu", type=int, metavar="N", help="let single-worker trials share a GPU")


def _add_training_options(parser: ArgumentParser) -> None:
    options.add_data_options(parser)
    options.add_recipe_options(parser)
    options.add_init_option(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the output directory for the model and the report")
    parser.add_argument("--overwrite", action="store_true", help="replace a model made from other data or settings")
    options.add_store_option(parser)
    options.add_cluster_options(parser)


def handle_run(arguments: Namespace, progress: Progress) -> None:
    """Extract, train and evaluate; write a model and a report. Repeating the command resumes it."""
    from captionry.report.schema import Report
    from captionry_jobs.cli import tables
    from captionry_jobs.run import run

    with configure_cluster(arguments, arguments.out) as cluster:
        content = run(
            arguments.data,
            arguments.out,
            recipe=load_recipe_option(arguments),
            images=arguments.images,
            store=arguments.store,
            overwrite=arguments.overwrite,
            config_files=list_config_files(arguments),
            cluster=cluster,
            progress=progress,
        )
    print(tables.format_run_summary(Report.model_validate(content), arguments.out))


def handle_tune(arguments: Namespace, progress: Progress) -> None:
    """Search over a recipe's keys; write the best model and a report. Repeating the command resumes it."""
    from captionry.report.schema import Report
    from captionry_jobs.cli import tables
    from captionry_jobs.search import tune

    with configure_cluster(arguments, arguments.out) as cluster:
        content = tune(
            arguments.data,
            arguments.out,
            search=load_search_option(arguments),
            recipe=load_recipe_option(arguments),
            images=arguments.images,
            store=arguments.store,
            overwrite=arguments.overwrite,
            config_files=list_config_files(arguments),
            cluster=cluster,
            progress=progress,
        )
    report = Report.model_validate(content)
    assert report.search is not None
    print(tables.format_search_summary(report.search))
    print(tables.format_run_summary(report, arguments.out))
