"""The export command."""

from typing import Annotated

import typer

from lmkin.cli.console import HubOption, ModelArgument, ModelDirOption, RevisionOption
from lmkin.cli.quantize import CalibrateOption, CalibrationDataOption
from lmkin.weights.block_formats import FORMATS


def export(
    model: ModelArgument,
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder, or for GGUF the file, to write.")],
    to: Annotated[str, typer.Option(metavar="transformers|gguf", help="The format.")],
    low_bit: Annotated[
        str | None, typer.Option(metavar="TYPE", help=f"For GGUF: {', '.join(FORMATS)}.", show_default="16 bits")
    ] = None,
    calibrate: CalibrateOption = False,
    calibration_data: CalibrationDataOption = None,
    max_shard_size: Annotated[str, typer.Option(metavar="SIZE", help="The largest safetensors file.")] = "2GB",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the model in OUT, and keep other files.")
    ] = False,
    hub: HubOption = None,
    revision: RevisionOption = None,
    model_dir: ModelDirOption = None,
) -> None:
    """Write a model for stock transformers and vLLM, or for llama.cpp and Ollama."""
    from lmkin.export import export_model

    written = export_model(
        model,
        out,
        to,
        low_bit=low_bit,
        calibrate=calibrate,
        calibration_data=calibration_data,
        max_shard_size=max_shard_size,
        overwrite=overwrite,
        model_dir=model_dir,
        hub=hub,
        revision=revision,
    )
    for path in written:
        print(f"Wrote {path}")
