"""The list of commands, and the one place where errors become messages."""

import io
import logging
import os
import signal
import sys
from contextlib import suppress
from typing import Annotated

import typer

from lmkin import __version__
from lmkin.checkpoints.side_files import remove_temporary_folders
from lmkin.cli import batch, chat, evaluate, export, info, kit, merge, models, quantize, serve, tune
from lmkin.cli.console import stderr
from lmkin.compat.memory import is_out_of_memory
from lmkin.compat.typer import Commands
from lmkin.errors import LmkinError

app = typer.Typer(cls=Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("list")(models.list_models)
app.command()(models.plugins)
app.command()(info.info)
app.command()(models.download)
app.command()(chat.chat)
app.command()(serve.serve)
app.command()(batch.batch)
app.command()(tune.tune)
app.command()(merge.merge)
app.command()(quantize.quantize)
app.command("eval")(evaluate.evaluate)
app.command()(export.export)
app.command()(kit.new_plugin)
app.command()(kit.check)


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


def _print_any_text() -> None:
    """Windows gives a file or pipe its own code page, and a path may hold bytes that are no text at all."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = sys.stdout.encoding if sys.stdout.isatty() else "utf-8"
        with suppress(OSError):  # It seeks, which fails if a pipe has taken a file's place under the stream.
            sys.stdout.reconfigure(encoding=encoding, errors="surrogateescape" if encoding == "utf-8" else "replace")


def _end_by(number: int, _: object) -> None:
    """As the signal itself would have, which runs none of Python's handlers for an exit."""
    remove_temporary_folders()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # A container's first process is not ended by its own signals.


def main() -> None:
    _print_any_text()
    for number in (signal.SIGTERM, signal.SIGHUP) if os.name == "posix" else ():
        if signal.getsignal(number) is signal.SIG_DFL:  # Under nohup, it stays ignored.
            signal.signal(number, _end_by)
    logger = logging.getLogger("lmkin")
    logger.handlers = [_ToStandardError()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # Its warnings are advice for programmers, and what matters of them comes back as our own errors.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        app(prog_name="lmkin")
    except (LmkinError, OSError) as error:
        stderr.print(f"error: {error}", style="red")
        sys.exit(1)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        advice = "Use shorter texts or smaller batches, a model in fewer bits (--low-bit, --qlora), or free some."
        stderr.print(f"error: memory ran out. {advice}", style="red")
        sys.exit(1)
