"""The batch command."""

from typing import Annotated

import typer

from lmkin.cli import generating as shared
from lmkin.cli.console import HubOption, ModelArgument, ModelDirOption, RevisionOption, TrustOption


def batch(
    model: ModelArgument,
    data: Annotated[str, typer.Argument(metavar="IN", help="Records as `tune` reads them, without the last reply.")],
    out: Annotated[str, typer.Argument(metavar="OUT", help="A JSON Lines file: each record with its reply.")],
    system: shared.SystemOption = None,
    adapter: shared.AdapterOption = None,
    low_bit: shared.LowBitOption = None,
    max_new_tokens: shared.MaxNewTokensOption = 512,
    temperature: shared.TemperatureOption = None,
    top_k: shared.TopKOption = None,
    top_p: shared.TopPOption = None,
    min_p: shared.MinPOption = None,
    repetition_penalty: shared.PenaltyOption = None,
    seed: shared.SeedOption = None,
    template_option: shared.TemplateOption = None,
    speculate: shared.SpeculateOption = True,
    parallel: shared.ParallelOption = 16,
    cache_size: shared.CacheSizeOption = "4GB",
    encoding: Annotated[str | None, typer.Option(help="Of IN, such as big5.", show_default="detected")] = None,
    columns: Annotated[str | None, typer.Option(help="Which of IN's fields is which, as for `tune`.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it is there.")] = False,
    dtype: shared.DtypeOption = None,
    hub: HubOption = None,
    revision: RevisionOption = None,
    model_dir: ModelDirOption = None,
    trust_remote_code: TrustOption = False,
) -> None:
    """Answer every record of a file. Run it again to go on after an interruption."""
    from lmkin.batching.job import batch as answer_all

    answer_all(
        model,
        data,
        out,
        system=system and shared.typed_text(system, "--system"),
        adapter=shared.one_adapter(adapter),
        low_bit=low_bit,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        template_options=shared.template_options(template_option),
        speculate=speculate,
        parallel=parallel,
        cache_size=cache_size,
        encoding=encoding,
        columns=columns,
        overwrite=overwrite,
        dtype=dtype,
        hub=hub,
        revision=revision,
        model_dir=model_dir,
        trust_remote_code=trust_remote_code,
    )
    print(f"Wrote {out}")
