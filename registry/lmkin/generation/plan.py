"""How a model will run: on the engine or through transformers, in which types, and why. No weight is read for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lmkin.adapters.peft_adapter import LoraAdapter, PeftAdapter
from lmkin.adapters.record import BaseQuantization, read_record, resolve_base
from lmkin.architecture import Architecture
from lmkin.checkpoints.tensor_info import FLOAT_DTYPES, parse_dtype
from lmkin.engine.adapter import AdapterWeights, read_adapter
from lmkin.engine.network import require_covered
from lmkin.engine.step import NotCovered
from lmkin.errors import CheckpointError, UsageError
from lmkin.generation.accelerators import may_have_accelerator
from lmkin.generation.options import only_in_generate
from lmkin.host.resolve import Location, ResolvedModel
from lmkin.hubs import fetch_adapter
from lmkin.loading.trust import trusted_network
from lmkin.text.overlay import with_adapter
from lmkin.text.profile import generation_settings
from lmkin.weights.block_choice import BlockTypes
from lmkin.weights.block_formats import BlockFormat, block_format
from lmkin.weights.folder import check_first_rounding, is_low_bit, is_packed, is_quantized, open_weights
from lmkin.weights.gguf_layout import unfused
from lmkin.weights.roles import DecoderWeights


@dataclass(frozen=True)
class Variant:
    """The base, or an adapter on it."""

    adapter: PeftAdapter | None
    described: ResolvedModel
    """With the tokenizer and the settings that hold for it."""
    updates: AdapterWeights | None = None
    """The adapter as the engine takes it."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    resolved: ResolvedModel
    variants: Sequence[Variant]
    low_bit: BlockFormat | None
    dtype: str | None
    """Both as the user asked."""
    in_blocks: bool
    """Whether its linear layers are low-bit, on either path."""
    trained_on: BaseQuantization | None = None
    """What bitsandbytes did to the base in the adapters' training, and is to do again."""
    types: BlockTypes | None = None
    """On the engine, the unread weights and the type of each. Off it, the modules decide what counts as a layer."""
    reason: str = ""
    """Why it runs through transformers. Empty on the engine."""

    @property
    def on_engine(self) -> bool:
        return not self.reason


def make_plan(
    model: Location | ResolvedModel,
    adapters: Sequence[Location | None] = (None,),
    *,
    low_bit: str | None = None,
    dtype: str | None = None,
    hub: str | None = None,
    **source: Any,
) -> Plan:
    """For one base in memory, with each of `adapters` on it. `None` stands for the base itself."""
    # A mistyped name should not cost a download.
    form, dtype = None if low_bit is None else block_format(low_bit), parse_dtype(dtype, FLOAT_DTYPES)
    folders = [fetch_adapter(str(adapter), hub=hub) if adapter else None for adapter in adapters]
    if not isinstance(model, ResolvedModel):
        record = next(filter(None, map(read_record, filter(None, folders))), None)
        model = resolve_base(model, record, hub=hub, ownerless_ids=False, **source)
    variants = [_variant(model, folder) for folder in folders]
    # With a dtype, another tool's packed weights are asked for with their exact values.
    in_blocks = form is not None or (is_low_bit(model) and not (dtype and is_packed(model)))
    plan = Plan(resolved=model, variants=variants, low_bit=form, dtype=dtype, in_blocks=in_blocks)
    try:
        return _on_engine(plan)
    except NotCovered as refusal:
        return _through_transformers(replace(plan, reason=str(refusal)))


def _variant(base: ResolvedModel, folder: Path | None) -> Variant:
    if folder is None:
        return Variant(None, base)
    adapter = PeftAdapter(folder)
    adapter.check_base(base.folder)
    return Variant(adapter, with_adapter(base, folder).as_model(base))


def _on_engine(plan: Plan) -> Plan:
    """Raises `NotCovered` with the first thing that keeps it off."""
    resolved = plan.resolved
    if not plan.in_blocks and is_quantized(resolved):
        raise NotCovered("it runs with the exact values that another tool packed")
    if not plan.in_blocks and any(_trained_on(plan)):
        raise NotCovered("its adapter was trained on a base that bitsandbytes quantised")
    if plan.dtype == "float64":
        raise NotCovered("float64 is asked for")
    if not (resolved.gguf and plan.in_blocks) and _suits_accelerator(plan):
        raise NotCovered("it runs on the GPU")
    if not is_low_bit(resolved) and resolved.entry and resolved.entry.implements("load_weights"):
        raise NotCovered("its plugin loads the weights in its own way")
    for variant in plan.variants:
        if lacking := only_in_generate(generation_settings(variant.described)):
            raise NotCovered(f"its generation settings ask for {lacking}")
    if isinstance(network := trusted_network(resolved), str):
        raise NotCovered(network)
    require_covered(network)
    runs_as = unfused(network) if resolved.gguf and plan.in_blocks and not plan.low_bit else None
    variants = [
        replace(one, updates=_updates(one.adapter, network, runs_as)) if one.adapter else one for one in plan.variants
    ]
    types = BlockTypes(weights := open_weights(resolved, network=runs_as), plan.low_bit)
    if weights.is_paddle:
        raise NotCovered("its weights are Paddle's")
    try:
        DecoderWeights(weights, runs_as or network)
    except CheckpointError as misfit:  # transformers knows more spellings, so it has the last word.
        raise NotCovered(str(misfit).removesuffix(".")) from None
    if plan.low_bit:
        check_first_rounding(resolved)
    return replace(plan, variants=variants, types=types)


def _updates(adapter: PeftAdapter, network: Architecture, runs_as: Architecture | None) -> AdapterWeights:
    try:
        lora = LoraAdapter(adapter.folder)
    except UsageError:
        raise NotCovered(f"the adapter in {adapter.folder} is no plain LoRA") from None
    return read_adapter(lora, network, runs_as)


def _suits_accelerator(plan: Plan) -> bool:
    """The engine is for the CPU, so a float or packed model goes to it unasked only where there is nothing faster."""
    if plan.low_bit or (plan.in_blocks and not is_packed(plan.resolved)) or not may_have_accelerator():
        return False
    from lmkin.modeling.devices import stays_on_cpu

    return not stays_on_cpu("auto")


def _trained_on(plan: Plan) -> set[BaseQuantization | None]:
    records = [one.adapter.record for one in plan.variants if one.adapter]
    return {one.quantization if one and one.quantization.method != "none" else None for one in records}


def _through_transformers(plan: Plan) -> Plan:
    from lmkin.modeling.classes import require_text_model

    require_text_model(plan.resolved)
    plan = replace(plan, in_blocks=plan.in_blocks and not _suits_accelerator(plan))
    bases = _trained_on(plan)
    if not any(bases) or plan.in_blocks or is_low_bit(plan.resolved):
        return plan
    if len(bases) > 1:
        raise UsageError(
            "These adapters were trained on bases that were quantised differently, so they cannot share one. "
            "Run them apart, or all on a low-bit base with --low-bit."
        )
    return replace(plan, trained_on=bases.pop())
