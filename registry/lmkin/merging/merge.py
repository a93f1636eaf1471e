"""One merge from start to finish."""

import dataclasses
import logging
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from lmkin import hubs
from lmkin.adapters.peft_adapter import LoraAdapter
from lmkin.adapters.record import BaseQuantization, check_base, resolve_base
from lmkin.checkpoints.atomic import atomic_folder, check_room, check_target
from lmkin.checkpoints.config_edits import with_dtype
from lmkin.checkpoints.tensor_info import COMPUTE_DTYPES, parse_dtype
from lmkin.checkpoints.writer import CheckpointWriter, parse_size
from lmkin.errors import CheckpointError, UsageError
from lmkin.host.resolve import ResolvedModel
from lmkin.merging import options
from lmkin.merging.combine import Part, combine
from lmkin.merging.companions import choose_companions
from lmkin.merging.completeness import check_described_tensors
from lmkin.merging.inputs import WeightedAdapter, open_adapters, parse_weights, training_quantization
from lmkin.merging.paddle.adapter import PaddleAdapter
from lmkin.merging.paddle.plan import plan_paddle
from lmkin.merging.peft.model import plan_peft
from lmkin.merging.recipe import MergePlan
from lmkin.merging.report import MergeReport
from lmkin.merging.streaming import Tally, write_plan
from lmkin.weights.encoding import Weights
from lmkin.weights.folder import open_weights
from lmkin.weights.tensor import check_finite

LARGE_ROUNDING_LOSS = 0.1

logger = logging.getLogger(__name__)


def merge_adapter(
    base: str | os.PathLike[str],
    adapter: str | os.PathLike[str] | Mapping[Any, float],
    save_dir: str | os.PathLike[str],
    *,
    max_shard_size: int | str = "2GB",
    safe_serialization: bool = True,
    device: torch.device | str = "auto",
    dtype: torch.dtype | str | None = None,
    base_quant: str = "auto",
    overwrite: bool = False,
    verify: bool = False,
    hub: str | None = None,
    revision: str | None = None,
    model_dir: str | os.PathLike[str] | None = None,
) -> MergeReport:
    """Write `base` with a peft or PaddleNLP LoRA `adapter` merged in to `save_dir`, or raise and write nothing.

    Args:
        base: A registered name, a hub id or a folder. The output has its format.
        adapter: A folder or a hub id, or several as `{adapter: weight, ...}`. A weight scales that LoRA's update.
        save_dir: Must be absent or empty, unless `overwrite` is set.
        max_shard_size: Bytes, or text such as "500MB". A larger tensor gets a shard of its own.
        safe_serialization: Write safetensors; otherwise .bin, or .pdparams for a Paddle base.
        device: Where to compute. "auto" takes a GPU only for quantising and decomposing, since the rest waits on disk.
        dtype: Of the output. `None` keeps each tensor's own.
        base_quant: How the base was quantised in training: "none", "nf4", "fp4" or "int8". "auto" reads it from the
            adapter's folder.
        verify: Compare outputs with the live adapter's first. Needs memory and disk for a float32 copy.
        hub: "huggingface" or "modelscope". By default, the one that the adapter was trained from.
        revision: Of the base. By default, the one that the adapter was trained from.
        model_dir: A folder to take the files of the named `base` from.
    """
    shard_size, output_dtype = parse_size(max_shard_size), parse_dtype(dtype)
    chosen_device, base_quant = options.parse_device(device), options.parse_base_quant(base_quant)
    target = os.fspath(save_dir)
    weights = parse_weights(adapter)
    local = [path for name in (base, *weights) if os.path.isdir(path := Path(name).expanduser())]  # noqa: PTH112
    replacing = check_target(target, overwrite=overwrite, inputs=local).exists() and overwrite

    adapters = open_adapters([(hubs.fetch_adapter(name, hub=hub), weight) for name, weight in weights.items()])
    folders, is_paddle = [one.adapter.folder for one in adapters], isinstance(adapters[0].adapter, PaddleAdapter)
    if verify and is_paddle:
        raise UsageError("--verify needs the live adapter, and a PaddleNLP one cannot run without Paddle")
    record = next((one.record for one in adapters if one.record), None)
    resolved = resolve_base(base, record, model_dir=model_dir, hub=hub, revision=revision)
    inputs = (resolved.folder, *folders)
    check_target(target, overwrite=overwrite, inputs=inputs)
    opened = open_weights(resolved)

    plan, quantization = _plan(resolved, opened, adapters, base_quant)
    _set_dtype(plan, output_dtype, opened)
    plan.config = plan.config | resolved.config_updates
    companions = choose_companions(resolved, folders, plan, same_framework=opened.is_paddle == is_paddle)
    unrounded = _in_float32(plan) if verify else plan
    check_room(target, plan.size + companions.size + (0 if unrounded is plan else unrounded.size + companions.size))
    check_finite(tensor for one in adapters for tensor in one.adapter.tensors.values())

    if chosen_device is None:
        is_slow = plan.base_quant != "none" or any(recipe.needs_whole_tensors for recipe in plan.recipes.values())
        chosen_device = torch.device("cuda" if is_slow and torch.cuda.is_available() else "cpu")
    unsafe_name = "model_state.pdparams" if opened.is_paddle else "pytorch_model.bin"

    def write(plan: MergePlan, place: Path) -> Tally:
        with CheckpointWriter(
            place,
            {name: (recipe.source.shape, recipe.dtype) for name, recipe in plan.recipes.items()},
            max_shard_size=shard_size,
            name="model.safetensors" if safe_serialization else unsafe_name,
            metadata={"format": "np" if opened.is_paddle else "pt"},
            write_through=replacing,
        ) as writer:
            tally = write_plan(plan, writer, chosen_device)
        companions.write(place)
        return tally

    # Waiting for the disk can take longer than the merge, and matters only when an older output is given up.
    with atomic_folder(target, overwrite=overwrite, inputs=inputs, sync=replacing) as staging:
        tally, verification = write(plan, staging), None
        if verify:
            from lmkin.merging.peft.verify import verify_merge

            with tempfile.TemporaryDirectory(dir=staging) as scratch:
                twin = staging if unrounded is plan else Path(scratch)
                if twin != staging:
                    write(unrounded, twin)
                live = [(one.adapter, one.weight) for one in adapters if isinstance(one.adapter, LoraAdapter)]
                verification = verify_merge(resolved, live, plan, quantization, staging, twin)

    report = MergeReport(
        folder=Path(target).expanduser(),
        tensors=len(plan.recipes),
        changed=tally.changed,
        dtype=plan.main_dtype(changed_only=True),
        rounded_away=tally.rounded_away,
        base_quant=plan.base_quant,
        verification=verification,
    )
    if not tally.update and not any(recipe.is_new for recipe in plan.recipes.values()):
        logger.warning("The adapter changes nothing: its update is zero, as it is before training")
    if report.rounded_away > LARGE_ROUNDING_LOSS:
        wider = "--dtype float16 or --dtype float32" if report.dtype == "bfloat16" else "--dtype float32"
        logger.warning(
            "The update is small for %s: %.0f%% of it was rounded away. Pass %s to keep it",
            report.dtype,
            100 * report.rounded_away,
            wider,
        )
    return report


def _plan(
    resolved: ResolvedModel, base: Weights, adapters: list[WeightedAdapter], base_quant: str
) -> tuple[MergePlan, BaseQuantization]:
    check_described_tensors(base)
    for one in adapters:
        if one.record:
            check_base(one.record, base.checkpoint)
    quantization = BaseQuantization()
    if isinstance(adapters[0].adapter, LoraAdapter):
        quantization = training_quantization(base, adapters, base_quant)
        if quantization.method != "none" and quantization.dtype is None and resolved.dtype in COMPUTE_DTYPES:
            quantization = dataclasses.replace(quantization, dtype=resolved.dtype)
    parts = []
    for one in adapters:
        try:
            if isinstance(one.adapter, PaddleAdapter):
                plan = plan_paddle(base, one.adapter, base_quant)
            else:
                plan = plan_peft(base, one.adapter, quantization)
        except (UsageError, CheckpointError) as error:
            if len(adapters) > 1:
                error.args = (f"{one.adapter.folder}: {error}",)
            raise
        parts.append(Part(one.adapter.folder, one.weight, plan))
    if len({part.plan.base_quant for part in parts}) > 1:
        raise UsageError("these adapters were trained on bases that were quantised differently; pass --base-quant")
    return combine(base, parts), quantization


def _set_dtype(plan: MergePlan, dtype: str | None, base: Weights) -> None:
    if dtype is None:
        return
    for name, recipe in plan.recipes.items():
        if recipe.source.is_float and name not in plan.fixed_dtype:
            recipe.dtype = dtype
    plan.config = with_dtype(plan.config, dtype, "dtype" if base.is_paddle else "torch_dtype")


def _in_float32(plan: MergePlan) -> MergePlan:
    """`plan` itself if it rounds nothing."""
    narrow = {name: recipe for name, recipe in plan.recipes.items() if recipe.dtype in ("float16", "bfloat16")}
    widened = {name: dataclasses.replace(recipe, dtype="float32") for name, recipe in narrow.items()}
    return dataclasses.replace(plan, recipes=plan.recipes | widened) if narrow else plan
