"""The quantize command."""

from typing import Annotated

import typer

from lmkin.cli.console import HubOption, ModelArgument, ModelDirOption, RevisionOption, TrustOption
from lmkin.weights.block_formats import FORMATS, block_format


def quantize(
    model: ModelArgument,
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder to write.")],
    low_bit: Annotated[str, typer.Option(metavar="TYPE", help=f"One of {', '.join(FORMATS)}.")] = "sym_int4",
    keep_float: Annotated[
        list[str] | None, typer.Option(metavar="MODULE", help="Leave this module in float. May be repeated.")
    ] = None,
    max_shard_size: Annotated[str, typer.Option(metavar="SIZE", help="The largest weight file.")] = "2GB",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the model in OUT, and keep other files.")
    ] = False,
    hub: HubOption = None,
    revision: RevisionOption = None,
    model_dir: ModelDirOption = None,
    trust_remote_code: TrustOption = False,
) -> None:
    """Save a model with 4-, 5- or 8-bit weights, for running on a CPU."""
    from lmkin.checkpoints.atomic import check_target
    from lmkin.checkpoints.writer import parse_size
    from lmkin.resolve import resolve

    # A mistake in these should not cost a download.
    form = block_format(low_bit)
    parse_size(max_shard_size)
    check_target(out, overwrite=overwrite)
    resolved = resolve(model, model_dir=model_dir, hub=hub, revision=revision, trust_remote_code=trust_remote_code)
    target = check_target(out, overwrite=overwrite, inputs=[resolved.folder])

    from lmkin.modeling.lowbit.loading import load_quantized
    from lmkin.modeling.lowbit.saving import save_new

    quantized = load_quantized(resolved, form, left_in_float=keep_float or ())
    save_new(quantized, target, max_shard_size=max_shard_size, overwrite=overwrite)
    size = sum(file.stat().st_size for file in target.glob("*.safetensors"))
    print(f"Wrote {out}: {form.name}, {size / 1e6:,.1f} MB")
