"""Opening a model for generation: on the engine if it is low-bit and covered, else through transformers."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkin.adapters.peft_adapter import LoraAdapter, PeftAdapter
from lmkin.adapters.record import check_base, read_record, resolve_base
from lmkin.checkpoints.side_files import has_tokenizer_files
from lmkin.checkpoints.tensor_info import parse_dtype
from lmkin.engine.decoder import NativeDecoder
from lmkin.engine.opening import open_stepper
from lmkin.engine.step import NotCovered
from lmkin.errors import UsageError
from lmkin.generation.model import TextModel
from lmkin.generation.options import only_in_generate
from lmkin.host.resolve import Location, ResolvedModel
from lmkin.hubs import fetch_adapter
from lmkin.text.light_tokenizer import converted_tokenizer, saved_tokenizer
from lmkin.text.overlay import with_adapter
from lmkin.text.profile import chat_profile, generation_settings
from lmkin.weights.block_formats import block_format
from lmkin.weights.folder import is_low_bit, open_weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Variant:
    """The base, or an adapter, with the side files that hold for it."""

    adapter: PeftAdapter | None
    described: ResolvedModel


def open_models(
    model: Location,
    adapters: Sequence[Location | None] = (None,),
    *,
    low_bit: str | None = None,
    dtype: str | None = None,
    may_generate: bool = False,
    hub: str | None = None,
    **source: Any,
) -> list[TextModel]:
    """One for each of `adapters`, over one base in memory. `None` stands for the base itself.

    A caller that `may_generate` calls transformers' `generate` where there is a `module`, and so gets one whenever the
    checkpoint's settings need it.
    """
    if low_bit is not None:
        block_format(low_bit)  # A mistyped name should not cost a download.
    dtype = parse_dtype(dtype)
    folders = [fetch_adapter(str(adapter), hub=hub) if adapter else None for adapter in adapters]
    record = next(filter(None, map(read_record, filter(None, folders))), None)
    resolved = resolve_base(model, record, hub=hub, ownerless_ids=False, **source)
    variants = [_variant(resolved, folder) for folder in folders]

    lacking = next(filter(None, (only_in_generate(generation_settings(one.described)) for one in variants)), "")
    if lacking and not may_generate:
        logger.warning("The model's generation settings ask for %s, which only `lmkin chat` applies.", lacking)
    refusal = f"its generation settings ask for {lacking}" if lacking and may_generate else ""
    # A GGUF file has no class of its own to check a description against. With a dtype, it is asked for in floats.
    is_ready = dtype is None if resolved.gguf else resolved.description_is_checked
    if is_ready and is_low_bit(resolved) and low_bit is None and not refusal:
        try:
            return _on_engine(open_stepper(open_weights(resolved)), resolved, variants, dtype)
        except NotCovered as reason:
            refusal = str(reason)
    return _through_torch(resolved, variants, low_bit, dtype, refusal)


def _variant(resolved: ResolvedModel, folder: Path | None) -> _Variant:
    if folder is None:
        return _Variant(None, resolved)
    return _Variant(PeftAdapter(folder), with_adapter(resolved, folder).as_model(resolved))


def _through_torch(
    resolved: ResolvedModel, variants: list[_Variant], low_bit: str | None, dtype: str | None, refusal: str
) -> list[TextModel]:
    from lmkin.generation.transformers_models import attach_each, text_models
    from lmkin.loading.entry import load_base
    from lmkin.modeling.lowbit.model import LowBitModel, stepper_of
    from lmkin.text.loading import add_stop_tokens, load_tokenizer

    tokenizers = [load_tokenizer(variant.described) for variant in variants]
    adapters = [variant.adapter for variant in variants]
    base = load_base(resolved, list(filter(None, adapters)), tokenizers[0], low_bit=low_bit, dtype=dtype)
    if isinstance(base, LowBitModel) and not refusal:
        try:
            return _on_engine(stepper_of(base), resolved, variants, dtype, tokenizers)
        except NotCovered as reason:
            refusal = str(reason)
    if refusal:
        logger.info("This runs through transformers, and not on the engine: %s.", refusal)
    modules = attach_each(base, adapters)
    for module, variant, tokenizer in zip(modules, variants, tokenizers, strict=True):
        add_stop_tokens(module, variant.described, tokenizer)
    facts = [_conversing(variant, tokenizer) for variant, tokenizer in zip(variants, tokenizers, strict=True)]
    return text_models(modules, facts, resolved.architecture)


def _on_engine(
    stepper: NativeDecoder,
    resolved: ResolvedModel,
    variants: list[_Variant],
    dtype: str | None,
    tokenizers: Sequence[Any] = (),
) -> list[TextModel]:
    handles = [variant.adapter and stepper.load_adapter(_plain_lora(variant.adapter)) for variant in variants]
    if not tokenizers:
        for variant in variants:
            if variant.adapter and variant.adapter.record:
                check_base(variant.adapter.record, resolved.folder)
        tokenizers = [_tokenizer(variant, resolved) for variant in variants]
    network, threads, cache_dtype = stepper.architecture, stepper.threads, dtype or "float16"
    numbers = 2 * network.num_layers * network.num_kv_heads * network.head_dim
    runs_on = f"{stepper.low_bit}, {stepper.instruction_set}, {threads} thread{'s' * (threads > 1)}, fast path"
    models = []
    for variant, handle, tokenizer in zip(variants, handles, tokenizers, strict=True):
        models.append(
            TextModel(
                backend=stepper,
                adapter=handle,
                runs_on=runs_on,
                context_length=network.max_positions,
                vocabulary=network.vocab_size,
                token_bytes=numbers * (4 if cache_dtype == "float32" else 2),
                cache_dtype=cache_dtype,
                **_conversing(variant, tokenizer),
            )
        )
    return models


def _plain_lora(adapter: PeftAdapter) -> LoraAdapter:
    try:
        return LoraAdapter(adapter.folder)
    except UsageError:
        raise NotCovered(f"the adapter in {adapter.folder} is no plain LoRA") from None


def _tokenizer(variant: _Variant, base: ResolvedModel) -> Any:
    brings_own = variant.adapter and has_tokenizer_files(variant.adapter.folder)
    is_converted = base.gguf and not brings_own
    light = converted_tokenizer(variant.described) if is_converted else saved_tokenizer(variant.described, base.folder)
    if light is not None:
        return light
    from lmkin.text.loading import load_tokenizer

    return load_tokenizer(variant.described)


def _conversing(variant: _Variant, tokenizer: Any) -> dict[str, Any]:
    """The fields of a `TextModel` that do not depend on what runs it."""
    profile = chat_profile(variant.described, tokenizer)
    form = variant.described.chat_format if tokenizer.chat_template else None
    return {"tokenizer": tokenizer, "settings": profile.settings, "stop_ids": profile.stop_ids, "chat_format": form}
