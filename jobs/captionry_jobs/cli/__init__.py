"""The `captionry` command. Results go to standard output, progress and errors to standard error."""

import contextlib
import io
import os
import signal
import sys

from captionry.utils.errors import CaptionryError
from captionry.utils.escaping import escape_control_characters
from captionry.utils.events import Event, LogEvent, forward_logs
from captionry_jobs.cli.parser import build_parser


def main(argv: list[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    from captionry_jobs.console import Console

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Captions and JSON are UTF-8 in every locale.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM cleans up as Ctrl-C does.
    try:
        with contextlib.closing(Console()) as console:

            def show_event(event: Event) -> None:
                console(_escape_log_event(event))

            with forward_logs(show_event):
                exit_code = arguments.command(arguments, show_event)
        sys.stdout.flush()
        return exit_code or 0
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (CaptionryError, OSError) as error:
        print(escape_control_characters(f"Error: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT


def _escape_log_event(event: Event) -> Event:
    """Keep a log message on one line, whatever file names it contains."""
    return event._replace(text=escape_control_characters(event.text)) if isinstance(event, LogEvent) else event
