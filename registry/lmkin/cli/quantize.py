"""The quantize command."""

from typing import Annotated

import typer

from lmkin.cli.console import HubOption, ModelArgument, ModelDirOption, RevisionOption, TrustOption, stderr
from lmkin.weights.block_formats import FORMATS, block_format

CalibrateOption = Annotated[
    bool, typer.Option("--calibrate", help="Round by what the layers do to text: far less error, in minutes.")
]
CalibrationDataOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="Calibrate on this text, or on examples as `lmkin tune` reads them.",
        show_default="text that the model writes",
    ),
]


def quantize(
    context: typer.Context,
    model: ModelArgument,
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder to write.")],
    low_bit: Annotated[
        str,
        typer.Option(
            metavar="TYPE", help=f"One of {', '.join(FORMATS)}.", show_default="sym_int4, or a packed model's own"
        ),
    ] = "sym_int4",
    calibrate: CalibrateOption = False,
    calibration_data: CalibrationDataOption = None,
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
    from lmkin.checkpoints.jsonfile import read_json
    from lmkin.checkpoints.writer import parse_size
    from lmkin.data.corpus import open_corpus
    from lmkin.host.resolve import resolve

    # A mistake in these should not cost a download.
    form = block_format(low_bit)
    parse_size(max_shard_size)
    check_target(out, overwrite=overwrite)
    corpus = None if calibration_data is None else open_corpus(calibration_data)
    resolved = resolve(model, model_dir=model_dir, hub=hub, revision=revision, trust_remote_code=trust_remote_code)
    target = check_target(out, overwrite=overwrite, inputs=[resolved.folder])

    from lmkin.calibration.model import load_calibrated
    from lmkin.loading.low_bit import load_quantized
    from lmkin.modeling.lowbit.model import runtime_info
    from lmkin.modeling.lowbit.saving import save_new
    from lmkin.weights.folder import check_first_rounding, is_low_bit
    from lmkin.weights.low_bit import CONFIG_KEY

    if is_low_bit(resolved):
        check_first_rounding(resolved)
    if calibrate or corpus:
        quantized = load_calibrated(resolved, form, corpus, left_in_float=keep_float or ())
    else:
        is_asked = (source := context.get_parameter_source("low_bit")) and source.name != "DEFAULT"
        quantized = load_quantized(resolved, form if is_asked else None, left_in_float=keep_float or ())
    save_new(quantized, target, max_shard_size=max_shard_size, overwrite=overwrite)
    size = sum(file.stat().st_size for file in target.glob("*.safetensors"))
    saved = read_json(target / "config.json")[CONFIG_KEY]["type"]
    print(f"Wrote {out}: {saved}, {size / 1e6:,.1f} MB")
    if (runs := runtime_info(quantized)) and runs.reason:
        stderr.print(f"It will take the ordinary path, which is slower: {runs.reason}.")
