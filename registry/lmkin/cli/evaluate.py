"""The eval command."""

import json
from typing import Annotated

import typer

from lmkin.cli.console import HubOption, ModelArgument, ModelDirOption, RevisionOption, TrustOption

_LINES = {
    "tokens": ("Tokens", ",d"),
    "perplexity": ("Perplexity", ".3f"),
    "loss": ("Loss", ".4f"),
    "replies": ("Replies", ",d"),
    "exact_match": ("Exact match", ".1%"),
    "reference_perplexity": ("Reference's perplexity", ".3f"),
    "kl": ("KL from the reference", ".5f"),
    "top1_agreement": ("Same top token", ".1%"),
}


def evaluate(
    model: ModelArgument,
    data: Annotated[str, typer.Argument(metavar="DATA", help="Plain text, or examples as `lmkin tune` reads them.")],
    adapter: Annotated[str | None, typer.Option(metavar="DIR", help="An adapter's folder or hub id.")] = None,
    low_bit: Annotated[str | None, typer.Option(metavar="TYPE", help="Quantise MODEL to this type first.")] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Also measure how far MODEL is from this one.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    max_length: Annotated[
        int | None, typer.Option(help="The most tokens that the model sees at once.", show_default="2048")
    ] = None,
    dtype: Annotated[str | None, typer.Option(show_default="what is fast on the device")] = None,
    encoding: Annotated[str | None, typer.Option(help="DATA's text encoding.", show_default="detected")] = None,
    columns: Annotated[str | None, typer.Option(metavar="THEIRS=OURS,...", help="Rename DATA's columns.")] = None,
    hub: HubOption = None,
    revision: RevisionOption = None,
    model_dir: ModelDirOption = None,
    trust_remote_code: TrustOption = False,
) -> None:
    """Measure a model's perplexity on a text, or its loss and exact matches on conversations."""
    from lmkin.evaluation import job

    result = job.evaluate(
        model,
        data,
        adapter=adapter,
        low_bit=low_bit,
        reference=reference,
        max_length=max_length,
        dtype=dtype,
        encoding=encoding,
        columns=columns,
        model_dir=model_dir,
        hub=hub,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    if as_json:
        print(json.dumps(result))
        return
    width = max(len(_LINES[key][0]) for key in result)
    for key, value in result.items():
        title, style = _LINES[key]
        print(f"{title:{width}}  {value:{style}}")
