"""The serve command."""

from typing import Annotated

import typer

from lmkin.cli import generating as shared
from lmkin.cli.console import HubOption, ModelArgument, ModelDirOption, RevisionOption, TrustOption


def serve(
    model: ModelArgument,
    host: Annotated[str, typer.Option(help="0.0.0.0 opens it to other machines.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="What clients must send.", show_default="LMKIN_API_KEY")
    ] = None,
    low_bit: shared.LowBitOption = None,
    adapter: Annotated[
        list[str] | None, typer.Option(metavar="NAME=DIR", help="Offer an adapter as a model. May be repeated.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What clients call the model.", show_default="MODEL")] = None,
    parallel: shared.ParallelOption = 16,
    max_queue: Annotated[int, typer.Option(min=0, help="How many more replies may wait.")] = 256,
    cache_size: shared.CacheSizeOption = "4GB",
    speculate: shared.SpeculateOption = True,
    dtype: shared.DtypeOption = None,
    hub: HubOption = None,
    revision: RevisionOption = None,
    model_dir: ModelDirOption = None,
    trust_remote_code: TrustOption = False,
) -> None:
    """Offer a model to applications, behind OpenAI's protocol."""
    adapters = shared.named_values(adapter, "--adapter", "NAME=DIR")

    from lmkin.serving import server

    server.serve(
        model,
        host=host,
        port=port,
        api_key=api_key,
        low_bit=low_bit,
        adapter=adapters,
        name=name,
        parallel=parallel,
        max_queue=max_queue,
        cache_size=cache_size,
        speculate=speculate,
        dtype=dtype,
        hub=hub,
        revision=revision,
        model_dir=model_dir,
        trust_remote_code=trust_remote_code,
    )
