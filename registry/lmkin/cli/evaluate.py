"""The eval command."""

import json
from typing import Annotated, Any

import typer

from lmkin.cli.console import ModelArgument
from lmkin.cli.flags import flags_of
from lmkin.evaluation import job

_LINES = {
    "tokens": ("Tokens", ",d"),
    "perplexity": ("Perplexity", ".3f"),
    "loss": ("Loss", ".4f"),
    "replies": ("Replies", ",d"),
    "exact_match": ("Exact match", ".1%"),
    "too_long": ("Too long to measure whole", ",d"),
    "reference_perplexity": ("Reference's perplexity", ".3f"),
    "kl": ("KL from the reference", ".5f"),
    "top1_agreement": ("Same top token", ".1%"),
}


@flags_of(job.evaluate)
def evaluate(
    model: ModelArgument,
    data: Annotated[str, typer.Argument(metavar="DATA", help="Plain text, or examples as `lmkin tune` reads them.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    **options: Any,
) -> None:
    """Measure a model's perplexity on a text, or its loss and exact matches on conversations."""
    result = job.evaluate(model, data, **options)
    if as_json:
        print(json.dumps(result))
        return
    width = max(len(_LINES[key][0]) for key in result)
    for key, value in result.items():
        title, style = _LINES[key]
        print(f"{title:{width}}  {value:{style}}")
