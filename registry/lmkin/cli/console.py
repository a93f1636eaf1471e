"""What all commands share: standard error, and the options that choose a model's source."""

from typing import Annotated

import typer


class _StandardError:
    def print(self, text: str = "", *, style: str | None = None, end: str = "\n") -> None:
        from rich.console import Console  # Not sooner, since it would delay a chat's first token.

        console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
        console.print(text, style=style, end=end)


stderr = _StandardError()

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A name from `lmkin list`, a hub id, a folder or a GGUF file.")
]
HubOption = Annotated[
    str | None,
    typer.Option(
        help="huggingface or modelscope.", show_default="LMKIN_HUB, else Hugging Face, or either for a listed model"
    ),
]
RevisionOption = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]
ModelDirOption = Annotated[
    str | None, typer.Option(help="Take the files of the named MODEL from this folder.", metavar="DIR")
]
TrustOption = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the checkpoint's own code if nothing else can load it.")
]
