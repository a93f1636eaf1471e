"""The quantize command."""

from typing import Annotated, Any

import typer

from lmkin import quantizing
from lmkin.cli.console import ModelArgument
from lmkin.cli.flags import flags_of
from lmkin.compat.memory import ask_for_huge_pages


@flags_of(quantizing.quantize)
def quantize(
    model: ModelArgument,
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder to write.")],
    **options: Any,
) -> None:
    """Save the best model of about 4.5 bits a weight, or of a given size or type, for running on a CPU."""
    ask_for_huge_pages()
    saved = quantizing.quantize(model, out, **options)
    kind = "mixed types" if saved.fidelity and not options.get("low_bit") else saved.low_bit
    print(f"Wrote {out}: {kind}, {saved.size / 1e6:,.1f} MB")
    if saved.fidelity:
        print(saved.fidelity)
