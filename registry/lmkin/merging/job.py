"""`lmkin.merge_adapter`. Its keywords are the command's flags too, so what is slow to import waits for the call."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from lmkin.errors import UsageError
from lmkin.flags import Flag, Overwrite, ShardSize
from lmkin.merging.report import MergeReport

if TYPE_CHECKING:
    import torch


def merge_adapter(
    base: str | os.PathLike[str],
    adapter: str | os.PathLike[str] | Mapping[Any, float],
    save_dir: str | os.PathLike[str],
    *,
    max_shard_size: ShardSize = "2GB",
    safe_serialization: Annotated[bool, Flag("Write safetensors, or else .bin or .pdparams.", panel="Format")] = True,
    device: Annotated["torch.device | str", Flag("auto, cpu, cuda, gpu or npu.", metavar="NAME")] = "auto",
    dtype: Annotated[
        "torch.dtype | str | None",
        Flag("float32, float16 or bfloat16.", metavar="TYPE", unset="the base's, or wider if the update needs it"),
    ] = None,
    base_quant: Annotated[str, Flag("The base in training: auto, none, nf4, fp4 or int8.", metavar="METHOD")] = "auto",
    overwrite: Overwrite = False,
    verify: Annotated[bool, Flag("Compare outputs with the live adapter's.")] = False,
    hub: str | None = None,
    revision: str | None = None,
    model_dir: str | os.PathLike[str] | None = None,
) -> MergeReport:
    """Write `base` with a peft or PaddleNLP LoRA `adapter` merged in to `save_dir`, or raise and write nothing.

    `base` is a name, a hub id or a folder, and the output has its format. `adapter` is a folder or a hub id, or several
    as `{adapter: weight, ...}`. `hub`, `revision` and `base_quant` are by default as the adapter's record has them.
    """
    from lmkin.adapters.record import resolve_base
    from lmkin.checkpoints.atomic import check_target
    from lmkin.checkpoints.tensor_info import parse_dtype
    from lmkin.checkpoints.writer import parse_size
    from lmkin.merging import inputs, options
    from lmkin.merging.planning import plan_merge
    from lmkin.merging.writing import write_merge
    from lmkin.weights.folder import open_weights

    shard_size, output_dtype = parse_size(max_shard_size), parse_dtype(dtype)
    chosen_device, base_quant = options.parse_device(device), options.parse_base_quant(base_quant)
    target, weights = os.fspath(save_dir), inputs.parse_weights(adapter)
    local = [path for name in (base, *weights) if os.path.isdir(path := Path(name).expanduser())]  # noqa: PTH112
    check_target(target, overwrite=overwrite, inputs=local)
    adapters = inputs.open_adapters(weights, hub)
    if verify and adapters[0].is_paddle:
        raise UsageError("--verify needs the live adapter, and a PaddleNLP one cannot run without Paddle")
    record = next((one.record for one in adapters if one.record), None)
    resolved = resolve_base(base, record, model_dir=model_dir, hub=hub, revision=revision)
    check_target(target, overwrite=overwrite, inputs=[resolved.folder, *(one.adapter.folder for one in adapters)])
    opened = open_weights(resolved)
    return write_merge(
        opened,
        adapters,
        plan_merge(opened, adapters, base_quant),
        target,
        dtype=output_dtype,
        shard_size=shard_size,
        safe_serialization=safe_serialization,
        device=chosen_device,
        overwrite=overwrite,
        verify=verify,
    )
