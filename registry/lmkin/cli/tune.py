"""`lmkin tune`."""

import logging
import os
import sys
from typing import Annotated, Any

import typer

from lmkin.cli.console import HubOption, ModelArgument, ModelDirOption, RevisionOption, TrustOption
from lmkin.tuning.settings import TuneSettings as Defaults

_ADAPTER, _OPTIMISER, _EXAMPLES, _MEMORY = "Adapter", "Optimiser", "Examples", "Memory and devices"


def _option(panel: str | None, text: str, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **options)


def tune(
    context: typer.Context,
    model: ModelArgument,
    data: Annotated[
        str, typer.Argument(metavar="DATA", help="Examples: JSON, CSV, Parquet, Excel, or a hub's data set.")
    ],
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder for the adapter and its checkpoints.")],
    dry_run: Annotated[bool, _option(None, "Show counts and the first example; load no weights.", "--dry-run")] = False,
    resume: Annotated[bool, _option(None, "Go on from the last checkpoint in OUT.", "--resume")] = False,
    overwrite: Annotated[bool, _option(None, "Replace an earlier run in OUT.", "--overwrite")] = False,
    save_steps: Annotated[
        int | None, _option(None, "Steps between checkpoints.", show_default="a tenth of the run, 10 to 500")
    ] = None,
    report_to: Annotated[
        list[str] | None, _option(None, "Also log to this tracker, such as tensorboard or wandb.", metavar="NAME")
    ] = None,
    from_adapter: Annotated[
        str | None, _option(_ADAPTER, "Start from this adapter, with its rank and targets.", metavar="DIR")
    ] = None,
    qlora: Annotated[bool, _option(_ADAPTER, "Train on a base quantised to NF4.", "--qlora")] = False,
    quant: Annotated[str | None, _option(_ADAPTER, "QLoRA with this type: nf4, fp4 or int8.")] = None,
    rank: Annotated[int, _option(_ADAPTER, "LoRA rank.", "--rank", "--lora-rank")] = Defaults.rank,
    alpha: Annotated[
        float | None, _option(_ADAPTER, "LoRA alpha.", "--alpha", "--lora-alpha", show_default="twice the rank")
    ] = None,
    dropout: Annotated[float, _option(_ADAPTER, "LoRA dropout.", "--dropout", "--lora-dropout")] = Defaults.dropout,
    targets: Annotated[str, _option(_ADAPTER, "all-linear, family (the plugin's), or module names with commas.")] = str(
        Defaults.targets
    ),
    control_tokens: Annotated[
        bool | None, _option(_ADAPTER, "Train the rows of the chat format's tokens.", show_default="on base models")
    ] = None,
    learning_rate: Annotated[float, _option(_OPTIMISER, "The peak rate.")] = Defaults.learning_rate,
    epochs: Annotated[float, _option(_OPTIMISER, "Passes over the examples.")] = Defaults.epochs,
    max_steps: Annotated[int | None, _option(_OPTIMISER, "Make this many steps, whatever --epochs says.")] = None,
    batch_size: Annotated[int, _option(_OPTIMISER, "Examples in a step, over all devices.")] = Defaults.batch_size,
    optimizer: Annotated[str, _option(_OPTIMISER, "adamw, adamw-8bit, adafactor or sgd.")] = Defaults.optimizer,
    schedule: Annotated[str, _option(_OPTIMISER, "cosine, linear or constant.")] = Defaults.schedule,
    warmup: Annotated[float, _option(_OPTIMISER, "Share of the steps in which the rate rises.")] = Defaults.warmup,
    weight_decay: Annotated[float, _option(_OPTIMISER, "Weight decay.")] = Defaults.weight_decay,
    max_grad_norm: Annotated[float, _option(_OPTIMISER, "Clip gradients; 0 for never.")] = Defaults.max_grad_norm,
    seed: Annotated[int, _option(_OPTIMISER, "For the adapter's start, the order and the split.")] = Defaults.seed,
    max_length: Annotated[
        int | None, _option(_EXAMPLES, "Cut examples to this many tokens.", show_default="the model's, up to 4096")
    ] = None,
    held_out: Annotated[float, _option(_EXAMPLES, "Share of examples only to measure on.")] = Defaults.held_out,
    validation: Annotated[str | None, _option(_EXAMPLES, "Other examples, only to measure on.", metavar="FILE")] = None,
    keep_best: Annotated[
        bool, _option(_EXAMPLES, "Save the checkpoint with the lowest validation loss.", "--keep-best")
    ] = False,
    columns: Annotated[
        str | None, _option(_EXAMPLES, "Rename fields, as in ask=prompt,reply=completion.", metavar="THEIRS=OURS")
    ] = None,
    encoding: Annotated[str | None, _option(_EXAMPLES, "DATA's encoding.", show_default="UTF-8")] = None,
    skip_bad: Annotated[bool, _option(_EXAMPLES, "Leave bad records out instead of stopping.", "--skip-bad")] = False,
    dtype: Annotated[
        str | None, _option(_MEMORY, "The base's: float32, bfloat16 or float16.", show_default="the fastest")
    ] = None,
    micro_batch_tokens: Annotated[
        int, _option(_MEMORY, "Most tokens in one forward pass; gradients accumulate over a step.")
    ] = Defaults.micro_batch_tokens,
    gradient_checkpointing: Annotated[
        bool, _option(_MEMORY, "Recompute activations: far less memory, slower.", "--gradient-checkpointing")
    ] = False,
    fsdp: Annotated[bool, _option(_MEMORY, "Under a launcher, shard the base with FSDP2.", "--fsdp")] = False,
    model_dir: ModelDirOption = None,
    hub: HubOption = None,
    revision: RevisionOption = None,
    trust_remote_code: TrustOption = False,
) -> None:
    """Train a LoRA or QLoRA adapter on a file of examples."""
    given = dict(locals())

    from lmkin.host.resolve import SOURCE_OPTIONS
    from lmkin.tuning import job

    typed = {name for name in given if getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"}
    settings = {name: given[name] for name in Defaults.__dataclass_fields__ if name in typed}
    source = {name: given[name] for name in SOURCE_OPTIONS}

    # Under a launcher, every process would say the same.
    speaks = os.environ.get("RANK", "0") == "0"
    if not speaks:
        logging.getLogger("lmkin").setLevel(logging.ERROR)
    if dry_run:
        report = job.dry_run(model, data, settings, **source)
    else:
        result = job.tune(model, data, out, resume=resume, overwrite=overwrite, **source, **settings)
        held_out_loss = "" if result.held_out_loss is None else f", held-out loss {result.held_out_loss:.4f}"
        report = f"Saved {result.folder}: {len(result.losses)} steps, last loss {result.losses[-1]:.4f}{held_out_loss}"
        report += f" at step {result.best_step}, the best" if result.best_step else ""
    if speaks:
        # Tokens may be in a script that the terminal's encoding lacks.
        output_encoding = sys.stdout.encoding or "utf-8"
        print(report.encode(output_encoding, "backslashreplace").decode(output_encoding))
