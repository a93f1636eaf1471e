"""The quantize command."""

from typing import Annotated, Any

import typer

from lmkin import quantizing
from lmkin.cli.console import ModelArgument
from lmkin.cli.flags import flags_of


@flags_of(quantizing.quantize)
def quantize(
    model: ModelArgument,
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder to write.")],
    **options: Any,
) -> None:
    """Save a model with 4-, 5- or 8-bit weights, for running on a CPU."""
    saved = quantizing.quantize(model, out, **options)
    print(f"Wrote {out}: {saved.low_bit}, {saved.size / 1e6:,.1f} MB")
