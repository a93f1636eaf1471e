"""From a plan to a merged folder, which appears whole or not at all."""

import dataclasses
import logging
import tempfile
from pathlib import Path
from typing import Any

import torch

from lmkin.adapters.merged import digest
from lmkin.adapters.peft_adapter import LoraAdapter
from lmkin.checkpoints.atomic import atomic_folder, check_room
from lmkin.checkpoints.provenance import Provenance
from lmkin.checkpoints.writer import CheckpointWriter
from lmkin.merging.companions import choose_companions
from lmkin.merging.inputs import WeightedAdapter
from lmkin.merging.precision import MOST_ROUNDED_AWAY, Rounding, out_of_float16
from lmkin.merging.recipe import MergePlan
from lmkin.merging.report import MergeReport, Verification
from lmkin.merging.streaming import Overflow, write_plan
from lmkin.weights.encoding import Weights
from lmkin.weights.tensor import check_finite

logger = logging.getLogger(__name__)


def write_merge(
    base: Weights,
    adapters: list[WeightedAdapter],
    plan: MergePlan,
    target: str,
    *,
    dtype: str | None,
    device: torch.device | None,
    **options: Any,
) -> MergeReport:
    """`options` are the keywords of `_publish`."""
    check_finite(tensor for one in adapters for tensor in one.adapter.tensors.values())
    if device is None:
        is_slow = plan.base_quant != "none" or any(recipe.needs_whole_tensors for recipe in plan.recipes.values())
        device = torch.device("cuda" if is_slow and torch.cuda.is_available() else "cpu")
    config_key, overflows = "dtype" if base.is_paddle else "torch_dtype", base.resolved.may_overflow_float16
    if overflows and (base.stored_quant or base.resolved.gguf):
        plan = out_of_float16(plan, config_key)
    rounding = Rounding(plan, device, overflows_float16=overflows)
    final = rounding.planned(dtype, config_key)
    try:
        changed, verification = _publish(base, adapters, final, target, device=device, **options)
    except Overflow:
        if dtype:
            raise
        final = rounding.planned("float32", config_key)  # float16 has more digits than bfloat16, but less range.
        changed, verification = _publish(base, adapters, final, target, device=device, **options)

    if not rounding.has_update and not any(recipe.is_new for recipe in plan.recipes.values()):
        logger.warning("The adapter changes nothing: its update is zero, as it is before training")
    if (lost := rounding.lost(final)) > MOST_ROUNDED_AWAY:
        logger.warning("%.0f%% of the update was rounded away in %s. Leave --dtype out to keep it", 100 * lost, dtype)
    elif not dtype and final.changed_dtype != plan.changed_dtype:
        logger.info("The output is %s, since %s would not keep the update.", final.changed_dtype, plan.changed_dtype)
    return MergeReport(
        folder=Path(target).expanduser(),
        tensors=len(final.recipes),
        changed=changed,
        dtype=final.changed_dtype,
        rounded_away=lost,
        base_quant=final.base_quant,
        verification=verification,
    )


def _publish(
    base: Weights,
    adapters: list[WeightedAdapter],
    plan: MergePlan,
    target: str,
    *,
    shard_size: int,
    safe_serialization: bool,
    device: torch.device,
    overwrite: bool,
    verify: bool,
) -> tuple[int, Verification | None]:
    """Returns how many tensors changed."""
    resolved, folders = base.resolved, [one.adapter.folder for one in adapters]
    replacing = overwrite and Path(target).expanduser().exists()
    companions = choose_companions(resolved, folders, plan, same_framework=base.is_paddle == adapters[0].is_paddle)
    unrounded = _in_float32(plan) if verify else plan
    check_room(target, plan.size + companions.size + (0 if unrounded is plan else unrounded.size + companions.size))
    unsafe_name = "model_state.pdparams" if base.is_paddle else "pytorch_model.bin"
    metadata = {"format": "np" if base.is_paddle else "pt"} | _provenance(base, adapters).metadata

    def write(plan: MergePlan, place: Path) -> int:
        with CheckpointWriter(
            place,
            {name: (recipe.source.shape, recipe.dtype) for name, recipe in plan.recipes.items()},
            max_shard_size=shard_size,
            name="model.safetensors" if safe_serialization else unsafe_name,
            metadata=metadata,
            write_through=replacing,
        ) as writer:
            changed = write_plan(plan, writer, device)
        companions.write(place)
        return changed

    # Waiting for the disk can take longer than the merge, and matters only when an older output is given up.
    with atomic_folder(target, overwrite=overwrite, inputs=(resolved.folder, *folders), sync=replacing) as staging:
        changed, verification = write(plan, staging), None
        if verify:
            from lmkin.merging.peft.verify import verify_merge

            with tempfile.TemporaryDirectory(dir=staging) as scratch:
                twin = staging if unrounded is plan else Path(scratch)
                if twin != staging:
                    write(unrounded, twin)
                live = [(one.adapter, one.weight) for one in adapters if isinstance(one.adapter, LoraAdapter)]
                verification = verify_merge(resolved, live, plan, staging, twin)
    return changed, verification


def _provenance(base: Weights, adapters: list[WeightedAdapter]) -> Provenance:
    """The output is a copy of nothing. It holds the base's adapters and these, but none that was subtracted."""
    weights = dict.fromkeys(Provenance.of(base.checkpoint).adapters, 1.0)
    weights |= {digest(one.adapter.tensors): one.weight for one in adapters if one.weight}
    return Provenance(adapters=tuple(name for name, weight in weights.items() if weight > 0))


def _in_float32(plan: MergePlan) -> MergePlan:
    """`plan` itself if it rounds nothing."""
    narrow = {name: recipe for name, recipe in plan.recipes.items() if recipe.dtype in ("float16", "bfloat16")}
    widened = {name: dataclasses.replace(recipe, dtype="float32") for name, recipe in narrow.items()}
    return dataclasses.replace(plan, recipes=plan.recipes | widened) if narrow else plan
