"""The list of commands, and the one place where errors become messages."""

import logging
import sys
from typing import Annotated

import typer

from lmkin import __version__
from lmkin.cli.console import stderr
from lmkin.errors import LmkinError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"lmkin {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Load, tune, merge, quantise and export language models, through a registry of model families."""


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            stderr.print(f"warning: {record.getMessage()}", style="yellow")
        else:
            stderr.print(record.getMessage(), style="dim")


def main() -> None:
    logger = logging.getLogger("lmkin")
    logger.handlers = [_ToStandardError()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        app(prog_name="lmkin")
    except (LmkinError, OSError) as error:
        stderr.print(f"error: {error}", style="red")
        sys.exit(1)
