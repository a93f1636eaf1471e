"""The options that chat, batch and serve share."""

import json
import os
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from lmkin.errors import UsageError

_OWN = "the model's"

SystemOption = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")]
AdapterOption = Annotated[list[str] | None, typer.Option(metavar="DIR", help="A LoRA adapter's folder or hub id.")]
LowBitOption = Annotated[str | None, typer.Option(metavar="TYPE", help="Run on the CPU in sym_int4 and the like.")]
DtypeOption = Annotated[str | None, typer.Option(show_default="what is fast on the device")]
MaxNewTokensOption = Annotated[int, typer.Option(min=1, help="The longest reply.")]
TemperatureOption = Annotated[
    float | None, typer.Option(min=0.0, help="0 always takes the likeliest token.", show_default=_OWN)
]
TopKOption = Annotated[int | None, typer.Option(min=0, help="Sample among this many tokens, or 0.", show_default=_OWN)]
TopPOption = Annotated[
    float | None, typer.Option(min=0.0, max=1.0, help="Sample within this much probability.", show_default=_OWN)
]
MinPOption = Annotated[
    float | None, typer.Option(min=0.0, max=1.0, help="Skip tokens under this share of the best.", show_default=_OWN)
]
PenaltyOption = Annotated[float | None, typer.Option(help="Over 1 makes used tokens less likely.", show_default=_OWN)]
SeedOption = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
TemplateOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="For the chat template, such as enable_thinking=false. May be repeated."),
]
SpeculateOption = Annotated[
    bool, typer.Option(help="In a low-bit model, guess several tokens a step from the context. It changes no reply.")
]
ParallelOption = Annotated[int, typer.Option(min=1, help="How many replies are written at once.")]
CacheSizeOption = Annotated[str, typer.Option(metavar="SIZE", help="The memory for all caches together.")]


def one_adapter(given: Sequence[str] | None) -> str | None:
    if given and len(given) > 1:
        raise UsageError(
            "Only one --adapter can run at a time. Combine several with `lmkin merge BASE ADAPTER OUT --add OTHER`, "
            "or offer each by name with `lmkin serve`."
        )
    return given[0] if given else None


def named_values(given: Sequence[str] | None, option: str, form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in given or ():
        name, _, value = text.partition("=")
        if not name.strip() or not value:
            raise UsageError(f"{option} takes {form}, not {text!r}.")
        if pairs.setdefault(name.strip(), value) != value:
            raise UsageError(f"{option} gives {name!r} twice.")
    return pairs


def template_options(given: Sequence[str] | None) -> dict[str, Any]:
    """A value is JSON if it can be, and else text. As text, "False" would count as true."""
    options: dict[str, Any] = {}
    for name, text in named_values(given, "--template-option", "NAME=VALUE").items():
        try:
            options[name] = json.loads(text.lower() if text.lower() in ("true", "false") else text)
        except ValueError:
            options[name] = typed_text(text, "--template-option")
    return options


def typed_text(text: str, source: str) -> str:
    """Bytes that were not in the terminal's encoding are read as a file's would be."""
    try:
        text.encode()
    except UnicodeEncodeError:
        from lmkin.checkpoints.textfile import decode_text

        return decode_text(os.fsencode(text), source)
    return text
