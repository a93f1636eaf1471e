"""The batch command."""

from typing import Annotated, Any

import typer

from lmkin.batching import job
from lmkin.cli.console import ModelArgument
from lmkin.cli.flags import flags_of
from lmkin.cli.generating import as_keywords


@flags_of(job.batch)
def batch(
    model: ModelArgument,
    data: Annotated[str, typer.Argument(metavar="IN", help="Records as `tune` reads them, without the last reply.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="A JSON Lines file: each record with its reply.")],
    **options: Any,
) -> None:
    """Answer every record of a file. Run it again to go on after an interruption."""
    job.batch(model, data, out, **as_keywords(options))
    print(f"Wrote {out}")
