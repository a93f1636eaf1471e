"""`lmkin tune`."""

import logging
import os
import sys
from typing import Annotated, Any

import typer

from lmkin.cli.console import ModelArgument
from lmkin.cli.flags import flags_of
from lmkin.tuning import job
from lmkin.tuning.settings import TuneSettings


@flags_of(job.tune, TuneSettings)
def tune(
    model: ModelArgument,
    data: Annotated[
        str, typer.Argument(metavar="DATA", help="Examples: JSON, CSV, Parquet, Excel, or a hub's data set.")
    ],
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder for the adapter and its checkpoints.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show counts and an example; load no weights.")] = False,
    **options: Any,
) -> None:
    """Train a LoRA or QLoRA adapter on a file of examples."""
    # Under a launcher, every process would say the same.
    speaks = os.environ.get("RANK", "0") == "0"
    if not speaks:
        logging.getLogger("lmkin").setLevel(logging.ERROR)
    if dry_run:
        report = job.dry_run(model, data, **options)
    else:
        result = job.tune(model, data, out, **options)
        held_out_loss = "" if result.held_out_loss is None else f", held-out loss {result.held_out_loss:.4f}"
        report = f"Saved {result.folder}: {len(result.losses)} steps, last loss {result.losses[-1]:.4f}{held_out_loss}"
        report += f" at step {result.best_step}, the best" if result.best_step else ""
    if speaks:
        # Tokens may be in a script that the terminal's encoding lacks.
        output_encoding = sys.stdout.encoding or "utf-8"
        print(report.encode(output_encoding, "backslashreplace").decode(output_encoding))
