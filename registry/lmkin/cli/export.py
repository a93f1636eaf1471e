"""The export command."""

from typing import Annotated, Any

import typer

from lmkin.cli.console import ModelArgument
from lmkin.cli.flags import flags_of
from lmkin.compat.memory import ask_for_huge_pages
from lmkin.export import export_model


@flags_of(export_model)
def export(
    model: ModelArgument,
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder, or for GGUF the file, to write.")],
    to: Annotated[str, typer.Option(metavar="transformers|gguf", help="The format.")],
    **options: Any,
) -> None:
    """Write a model for stock transformers and vLLM, or for llama.cpp and Ollama."""
    ask_for_huge_pages()
    written = export_model(model, out, to, **options)
    for path in written:
        print(f"Wrote {path}")
    if written.fidelity:
        print(f"{written[0].stat().st_size / 1e6:,.1f} MB, {written.fidelity}")
