"""The `caption` and `serve` commands."""

import contextlib
import logging
import signal
from argparse import Namespace
from typing import Any

from captionry import starter
from captionry.utils.errors import CaptionryError
from captionry.utils.escaping import escape_control_characters
from captionry.utils.events import Progress
from captionry.utils.formatting import format_count
from captionry_jobs.cli import options
from captionry_jobs.cli.arguments import configure_cluster, get_decoding_options

logger = logging.getLogger(__name__)


def add_commands(subparsers: options.Subparsers) -> None:
    parser = options.add_command(subparsers, "caption", handle_caption)
    options.add_encoder_option(parser)
    options.add_decoding_options(parser)
    options.add_store_option(parser)
    options.add_cluster_options(parser)
    parser.add_argument("--model", action="append", help=f"{options.MODEL_HELP} (the default); repeat for an ensemble")
    parser.add_argument("paths", nargs="+", metavar="PATH", help="images, directories, or globs such as 'a/**/*.jpg'")
    parser.add_argument(
        "--output", metavar="FILE", help="instead of printing: .jsonl, .csv, .parquet, or .json for COCO results"
    )
    parser.add_argument(
        "--scores", action="store_true", help="add each caption's log-probability, and its confidence from 0 to 1"
    )
    parser.add_argument("--sidecars", action="store_true", help="instead of printing: a .txt beside each image")
    parser.add_argument("--overwrite", action="store_true", help="replace the output, or each photo.txt, if they exist")

    parser = options.add_command(subparsers, "serve", handle_serve)
    options.add_encoder_option(parser)
    options.add_cluster_options(parser)
    parser.add_argument(
        "model",
        nargs="*",
        metavar="MODEL",
        help=f"{options.MODEL_HELP}, which is used if none is named; the first is the default",
    )
    parser.add_argument("--name", action="append", default=[], help="once for each model (default: its directory name)")
    parser.add_argument("--ensemble", action="store_true", help="serve several models as one")
    parser.add_argument("--host", default="127.0.0.1", help="any other needs $CAPTIONRY_API_KEY (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="(default: %(default)s)")
    parser.add_argument("--no-auth", action="store_true", help="let anyone who can reach --host use it without a key")
    parser.add_argument("--cpus", type=float, metavar="X", help="per replica (default: a node's or a GPU's, up to 8)")
    parser.add_argument("--gpus", type=float, metavar="X", help="per replica, as in 0.25 (default: 1 if there are any)")
    parser.add_argument("--min-replicas", type=int, metavar="N", help="0 stops them all when idle (default: 1)")
    parser.add_argument("--max-replicas", type=int, metavar="N", help="(default: as many as fit)")
    parser.add_argument("--scale-down-seconds", type=float, metavar="X", help="a replica's idle timeout (default: 120)")
    parser.add_argument("--gateways", type=int, metavar="N", help="processes that parse requests (default: 1)")
    parser.add_argument("--stop", action="store_true", help="stop the server on a cluster")


def handle_caption(arguments: Namespace, progress: Progress) -> None:
    """Caption images. Repeating the command resumes it. Exits with 1 if any image could not be read."""
    from captionry_jobs.caption import caption_files

    output = arguments.output or (None if arguments.sidecars else _print_caption_row)
    with configure_cluster(arguments) as cluster:
        counts = caption_files(
            arguments.paths,
            _select_models(arguments),
            output,
            sidecars=arguments.sidecars,
            scores=arguments.scores,
            overwrite=arguments.overwrite,
            encoder=arguments.encoder,
            decoding=get_decoding_options(arguments),
            store=arguments.store,
            cluster=cluster,
            progress=progress,
        )
    if arguments.output or arguments.sidecars:
        logger.info(f"Wrote {format_count(counts.captions, 'caption')} to {arguments.output or 'text files'}")
    if counts.existing:
        logger.info(
            f"Kept the existing captions of {format_count(counts.existing, 'image')}. "
            "--overwrite replaces photo.txt, unless the image has a caption file of another name."
        )
    if counts.errors:
        raise CaptionryError(
            f"{format_count(counts.errors, 'image')} could not be used. Replace or leave out the files named above."
        )


def _print_caption_row(row: dict[str, Any]) -> None:
    """Print a result as tab-separated values. The row of an unreadable image has no caption, and is not printed."""
    from tqdm import tqdm

    if "caption" not in row:
        return
    cells = [escape_control_characters(row[name]) for name in ("image", "caption")]
    scores = [row[name] for name in ("log_probability", "confidence") if name in row]
    cells += ["" if score is None else f"{score:.3f}" for score in scores]
    tqdm.write("\t".join(cells))


def handle_serve(arguments: Namespace, progress: Progress) -> None:
    """Answer POST /caption, with a page at /: until Ctrl-C, or on a cluster until --stop."""
    if arguments.stop and arguments.model:
        raise CaptionryError(f"--stop ends the whole server and takes no MODEL; got {', '.join(arguments.model)}.")
    from captionry_jobs.serve import assign_model_names, deploy, serving, stop
    from captionry_serve.settings import ServerSettings

    with configure_cluster(arguments) as cluster:
        if arguments.stop:
            stop(cluster, progress)
            return
        model_paths = _select_models(arguments)
        models = assign_model_names([model_paths] if arguments.ensemble else model_paths, arguments.name)
        option_names = {*ServerSettings.model_fields, "host", "port"}
        server_options = {name: value for name, value in vars(arguments).items() if name in option_names}
        server_options |= {"encoders": arguments.encoder, "cluster": cluster, "progress": progress}
        if cluster.target == "local":
            with serving(models, **server_options) as url, contextlib.suppress(KeyboardInterrupt):
                logger.info(f"Serving at {url} until Ctrl-C. Open it, or: curl --data-binary @a.jpg {url}/caption")
                while True:
                    signal.pause()
            return
        url = deploy(models, **server_options)
    print(f"Serving at {url} on the cluster's nodes, until `captionry serve --stop`")


def _select_models(arguments: Namespace) -> list[str]:
    """Return the models on the command line, or else the starter model. Using the starter model logs a notice."""
    models = arguments.model or [starter.NAME]
    if starter.NAME in models:
        logger.info(starter.NOTICE)
    return models
