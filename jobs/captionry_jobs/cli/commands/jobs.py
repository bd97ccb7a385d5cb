"""The `submit` and `jobs` commands, which use a cluster's Jobs API."""

import json
import logging
import os
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from captionry.utils.errors import CaptionryError
from captionry.utils.events import Progress
from captionry_jobs.cli import options
from captionry_jobs.cli.arguments import load_recipe_option, load_search_option
from captionry_jobs.cli.argv import build_argv

if TYPE_CHECKING:
    from captionry_jobs.submit import JobClient

logger = logging.getLogger(__name__)


def add_commands(subparsers: options.Subparsers, root_parser: ArgumentParser) -> None:
    """Add both commands. `submit` parses the command that it submits with `root_parser`."""
    parser = options.add_command(subparsers, "submit", handle_submit)
    parser.set_defaults(root_parser=root_parser)
    _add_dashboard_option(parser)
    parser.add_argument(
        "--detach", action="store_true", help="print the job's id and return, instead of following its log"
    )
    parser.add_argument("argv", nargs="+", metavar="-- COMMAND", help="as in: -- run DATA --out DIR")

    parser = options.add_command(subparsers, "jobs", handle_jobs)
    _add_dashboard_option(parser)
    options.add_json_option(parser)
    parser.add_argument("action", choices=("list", "status", "logs", "stop"))
    parser.add_argument("id", nargs="?", metavar="JOB")
    parser.add_argument("--follow", action="store_true", help="with logs: until the job ends, and exit with its code")


def _add_dashboard_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--address", metavar="URL", help="the cluster's dashboard (default: $RAY_API_SERVER_ADDRESS, or $RAY_ADDRESS)"
    )


def handle_submit(arguments: Namespace, progress: Progress) -> int:
    """Run another command as a job on a cluster, follow its log, and exit with its code."""
    from captionry_jobs.submit import JobClient

    job_arguments = arguments.root_parser.parse_args(arguments.argv)
    if job_arguments.command in (handle_submit, handle_jobs) or getattr(job_arguments, "address", None):
        raise CaptionryError("A job runs on the cluster that it is sent to. Give --address once, before the --.")
    if hasattr(job_arguments, "store"):
        job_arguments.store = job_arguments.store or os.environ.get("CAPTIONRY_STORE")
    config_files = _inline_config_files(job_arguments)
    client = JobClient(arguments.address)
    job_id = client.submit(build_argv(job_arguments), config_files)
    if arguments.detach:
        print(job_id)
        return 0
    logger.info(f"Submitted {job_id}")
    return _follow_job(client, job_id)


def handle_jobs(arguments: Namespace, progress: Progress) -> int:
    """List a cluster's jobs; or show one job's status or log, or stop it."""
    from captionry_jobs.cli import tables
    from captionry_jobs.submit import JobClient

    if arguments.action == "list" and arguments.id:
        raise CaptionryError(f"`jobs list` takes no JOB; got {arguments.id}.")
    if arguments.action != "list" and not arguments.id:
        raise CaptionryError(f"`jobs {arguments.action}` requires JOB, a job's id. `jobs list` shows the ids.")
    client = JobClient(arguments.address)
    if arguments.action == "logs" and arguments.follow:
        return _follow_job(client, arguments.id)
    if arguments.action == "logs":
        print(client.get_logs(arguments.id), end="")
    elif arguments.action == "list":
        statuses = client.list_jobs()
        print(json.dumps(statuses) if arguments.json else tables.format_job_table(statuses))
    else:
        status = client.stop(arguments.id) if arguments.action == "stop" else client.get_status(arguments.id)
        print(json.dumps(status) if arguments.json else tables.format_job_table([status]))
    return 0


def _follow_job(client: JobClient, job_id: str) -> int:
    try:
        return client.follow(job_id, lambda text: print(text, end="", flush=True))
    except KeyboardInterrupt:
        logger.info(f"The job goes on. To end it: captionry jobs stop {job_id} --address {client.address}")
        raise


def _inline_config_files(arguments: Namespace) -> dict[str, str]:
    """Validate the recipe and the search, and return them as self-contained YAML, by path in the configs package.

    `arguments` is changed to name these files.
    """
    import yaml

    contents = {}
    if getattr(arguments, "recipe", None) or getattr(arguments, "set", None):
        contents["recipes/submitted.yaml"] = load_recipe_option(arguments).model_dump(exclude_unset=True)
        arguments.recipe = "submitted"
    if hasattr(arguments, "search"):
        contents["searches/submitted.yaml"] = load_search_option(arguments).model_dump()
        arguments.search = "submitted"
    return {name: yaml.safe_dump(values, sort_keys=False) for name, values in contents.items()}
