"""The serve command."""

from typing import Any

from lmkin.cli.console import ModelArgument
from lmkin.cli.flags import flags_of
from lmkin.cli.generating import named_values
from lmkin.serving import job


@flags_of(job.serve)
def serve(model: ModelArgument, **options: Any) -> None:
    """Offer a model to applications, behind OpenAI's and Anthropic's protocols."""
    job.serve(model, adapter=named_values(options.pop("adapter", None), "--adapter", "NAME=DIR"), **options)
