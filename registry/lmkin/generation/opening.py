"""Loading a model as its plan says. Every job that makes or scores text opens its model here."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmkin.engine.opening import open_stepper
from lmkin.engine.step import NotCovered
from lmkin.errors import UsageError
from lmkin.generation.model import TextModel
from lmkin.generation.plan import Plan, Variant, make_plan
from lmkin.gguf.header import gguf_parts
from lmkin.host.resolve import Location
from lmkin.text.loading import add_stop_tokens, load_tokenizer
from lmkin.text.profile import chat_profile

logger = logging.getLogger(__name__)

_MODEL_FILES = (
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".pdparams",
    ".py",
    "/config.json",
    "adapter_config.json",
)


def open_models(model: Location, adapters: Sequence[Location | None] = (None,), **options: Any) -> list[TextModel]:
    """One for each of `adapters`, over one base in memory. The arguments are those of `make_plan`."""
    plan = make_plan(model, adapters, **options)
    return load_models(plan, load_tokenizers(plan))


def load_tokenizers(plan: Plan) -> list[Any]:
    """One for each variant. They come before the weights, since they are quick to find fault with."""
    light_from = plan.resolved if plan.on_engine else None
    return [load_tokenizer(variant.described, light_from=light_from) for variant in plan.variants]


def load_models(plan: Plan, tokenizers: Sequence[Any]) -> list[TextModel]:
    facts = [_conversing(variant, tokenizer) for variant, tokenizer in zip(plan.variants, tokenizers, strict=True)]
    facts = [known | {"files": _files(plan, variant)} for known, variant in zip(facts, plan.variants, strict=True)]
    if plan.on_engine:
        try:
            return _on_engine(plan, facts)
        except NotCovered as fault:  # The kernels check again what the plan has.
            raise UsageError(f"The engine cannot run this: {fault}. LMKIN_FAST_PATH=0 does without it.") from None
    from lmkin.generation.transformers_models import load_modules, text_models

    if plan.in_blocks or any(one.adapter for one in plan.variants):  # `lmkin info` knows nothing of adapters.
        logger.info("This runs through transformers, and not on the engine: %s.", plan.reason)
    modules = load_modules(plan, tokenizers[0])
    for module, variant, tokenizer in zip(modules, plan.variants, tokenizers, strict=True):
        add_stop_tokens(module, variant.described, tokenizer)
    return text_models(modules, facts, plan.resolved.architecture)


def _on_engine(plan: Plan, facts: Sequence[dict[str, Any]]) -> list[TextModel]:
    assert plan.types and plan.types.weights
    stepper = open_stepper(plan.types.weights, plan.types.asked)
    network, threads, cache_dtype = stepper.architecture, stepper.threads, plan.dtype or "float16"
    runs_on = f"{stepper.low_bit}, {stepper.instruction_set}, {threads} thread{'s' * (threads > 1)}, fast path"
    return [
        TextModel(
            backend=stepper,
            adapter=variant.updates and stepper.adapt(variant.updates),
            runs_on=runs_on,
            context_length=network.max_positions,
            vocabulary=network.vocab_size,
            cache_dtype=cache_dtype,
            **known,
        )
        for variant, known in zip(plan.variants, facts, strict=True)
    ]


def _files(plan: Plan, variant: Variant) -> list[Path]:
    files = gguf_parts(plan.resolved.gguf) if plan.resolved.gguf else _model_files(plan.resolved.folder)
    return files + (_model_files(variant.adapter.folder) if variant.adapter else [])


def _model_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if file.as_posix().endswith(_MODEL_FILES) and file.is_file())


def _conversing(variant: Variant, tokenizer: Any) -> dict[str, Any]:
    """The fields of a `TextModel` that do not depend on what runs it."""
    profile = chat_profile(variant.described, tokenizer)
    return {"tokenizer": tokenizer, "settings": profile.settings, "stop_ids": profile.stop_ids}
