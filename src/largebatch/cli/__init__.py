"""The command line. It parses and prints; the logic is in `largebatch.api` and below."""

import sys

from largebatch.cli import data, grids, measure, predict, reports, runs, site  # noqa: F401 (each adds its commands)
from largebatch.cli.options import app
from largebatch.errors import UserError


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="largebatch")
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if error.filename is None:
            raise
        sys.exit(f"error: {error.filename}: {error.strerror}")


def script(path: str, default_command: str) -> None:
    """The command line of a file that defines `tables(scale)`: python FILE [COMMAND] [OPTIONS]."""
    arguments = sys.argv[1:]
    command = arguments.pop(0) if arguments and not arguments[0].startswith("-") else default_command
    main([command, path, *arguments])
