"""One merge from start to finish."""

import dataclasses
import logging
import os
import tempfile
from pathlib import Path

import torch

from lmkin import hubs
from lmkin.adapters import lora_config
from lmkin.adapters.peft_adapter import LoraAdapter
from lmkin.adapters.record import AdapterRecord, BaseQuantization, check_base, read_record, resolve_base
from lmkin.checkpoints.atomic import atomic_folder, check_room, check_target
from lmkin.checkpoints.config_edits import with_dtype
from lmkin.checkpoints.tensor_info import COMPUTE_DTYPES, parse_dtype
from lmkin.checkpoints.writer import CheckpointWriter, parse_size
from lmkin.errors import CheckpointError, UsageError
from lmkin.merging import options
from lmkin.merging.companions import choose_companions
from lmkin.merging.paddle import adapter as paddle_adapter
from lmkin.merging.paddle.adapter import PaddleAdapter
from lmkin.merging.paddle.plan import plan_paddle
from lmkin.merging.peft.model import plan_peft
from lmkin.merging.recipe import MergePlan
from lmkin.merging.report import MergeReport
from lmkin.merging.streaming import Tally, write_plan
from lmkin.weights.encoding import Weights
from lmkin.weights.folder import is_low_bit, open_weights
from lmkin.weights.tensor import check_finite

LARGE_ROUNDING_LOSS = 0.1

logger = logging.getLogger(__name__)


def merge_adapter(
    base: str | os.PathLike[str],
    adapter: str | os.PathLike[str],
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
        adapter: A folder or a hub id.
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
    local = [path for path in (Path(base).expanduser(), Path(adapter).expanduser()) if os.path.isdir(path)]  # noqa: PTH112
    replacing = check_target(target, overwrite=overwrite, inputs=local).exists() and overwrite

    folder = hubs.fetch_adapter(adapter, hub=hub)
    loaded, record = _open_adapter(folder), read_record(folder)
    if verify and isinstance(loaded, PaddleAdapter):
        raise UsageError("--verify needs the live adapter, and a PaddleNLP one cannot run without Paddle")
    resolved = resolve_base(base, record, model_dir=model_dir, hub=hub, revision=revision)
    inputs = (resolved.folder, folder)
    check_target(target, overwrite=overwrite, inputs=inputs)
    if is_low_bit(resolved):
        raise UsageError(
            f"{resolved.folder} is a low-bit folder. Merge into the float model, then run `lmkin quantize`. An adapter "
            "that was trained on the low-bit folder itself has no exact merge: run it with `lmkin chat --adapter`"
        )
    opened = open_weights(resolved)

    quantization = BaseQuantization()
    if record:
        check_base(record, opened.checkpoint)
    if isinstance(loaded, PaddleAdapter):
        plan = plan_paddle(opened, loaded, base_quant)
    else:
        quantization = _training_quantization(opened, loaded, record, base_quant)
        if quantization.method != "none" and quantization.dtype is None and resolved.dtype in COMPUTE_DTYPES:
            quantization = dataclasses.replace(quantization, dtype=resolved.dtype)
        plan = plan_peft(opened, loaded, quantization)
    _set_dtype(plan, output_dtype, opened)
    plan.config = plan.config | resolved.config_updates
    same_framework = opened.is_paddle == isinstance(loaded, PaddleAdapter)
    companions = choose_companions(resolved, folder, plan, same_framework)
    unrounded = _in_float32(plan) if verify else plan
    check_room(target, plan.size + companions.size + (0 if unrounded is plan else unrounded.size + companions.size))
    check_finite(loaded.tensors.values())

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
        if verify and isinstance(loaded, LoraAdapter):
            from lmkin.merging.peft.verify import verify_merge

            with tempfile.TemporaryDirectory(dir=staging) as scratch:
                twin = staging if unrounded is plan else Path(scratch)
                if twin != staging:
                    write(unrounded, twin)
                verification = verify_merge(resolved, loaded, plan, quantization, staging, twin)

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


def _open_adapter(folder: Path) -> LoraAdapter | PaddleAdapter:
    if (folder / lora_config.CONFIG_FILE).exists():
        return LoraAdapter(folder)
    if (folder / paddle_adapter.CONFIG_FILE).exists():
        return PaddleAdapter(folder)
    hint = " It holds a model: the order is BASE ADAPTER OUT." if (folder / "config.json").exists() else ""
    raise CheckpointError(
        f"{folder} is not an adapter: it has neither {lora_config.CONFIG_FILE} nor {paddle_adapter.CONFIG_FILE}.{hint}"
    )


def _training_quantization(
    base: Weights, adapter: LoraAdapter, record: AdapterRecord | None, asked: str
) -> BaseQuantization:
    recorded = record.quantization if record else BaseQuantization()
    method = recorded.method if asked == "auto" else asked
    if base.stored_quant and method not in ("none", base.stored_quant):
        raise UsageError(
            f"{base.name} is stored as {base.stored_quant}, but base_quant is {method}; use the float base"
        )
    if record and method != recorded.method:
        logger.warning("The adapter's record says base_quant %s; merging with %s as asked", recorded.method, method)
    if not record and asked == "auto" and not base.stored_quant and "bnb-" in adapter.config.base_name.lower():
        logger.warning(
            "The adapter was trained on %s. If that is quantised, pass --base-quant", adapter.config.base_name
        )
    elif not record and asked == "auto" and not base.stored_quant:
        logger.info("The adapter has no record of its base. If it was trained with QLoRA, pass --base-quant.")
    if recorded.method == "none":
        recorded = BaseQuantization(dtype=recorded.dtype)
    return dataclasses.replace(recorded, method=method)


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
