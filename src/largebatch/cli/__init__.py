"""The command line. It parses and prints; the logic is in `largebatch.api` and below."""

import signal
import sys

from largebatch.errors import UserError


def main(arguments: list[str] | None = None) -> None:
    # Ctrl-C during the imports has nothing to save, and ends the process without a traceback.
    usual_handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    from largebatch.cli import data, grids, measure, predict, reports, runs, site  # noqa: F401 (each adds its commands)
    from largebatch.cli.options import app

    try:
        signal.signal(signal.SIGINT, usual_handler)
        app(arguments, prog_name="largebatch")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")


def script(path: str, default_command: str) -> None:
    """The command line of a file that defines `tables(scale)`: python FILE [COMMAND] [OPTIONS]."""
    arguments = sys.argv[1:]
    command = arguments.pop(0) if arguments and not arguments[0].startswith("-") else default_command
    main([command, path, *arguments])
