"""`--from-adapter`: a new run that starts from an adapter's weights, and so has its rank and targets."""

import dataclasses
from collections.abc import Set
from typing import Any

from lmkin.adapters.peft_adapter import LoraAdapter
from lmkin.errors import UsageError
from lmkin.modeling.live_adapter import attach_for_training
from lmkin.tuning.settings import TuneSettings, flag


def settings_for(adapter: LoraAdapter, settings: TuneSettings, given: Set[str]) -> TuneSettings:
    """What the adapter fixes cannot be chosen again. Its base is quantised as before, unless the user says how."""
    fields = adapter.settings.fields
    targets = fields.get("target_modules") or ()
    stored = {
        "rank": fields.get("r", 8),
        "alpha": fields.get("lora_alpha", 8),
        "dropout": fields.get("lora_dropout") or 0.0,
        "targets": [targets] if isinstance(targets, str) else sorted(targets),
        "control_tokens": bool(adapter.config.tokens),
    }
    for name in sorted(given & stored.keys()):
        if (settings.target_names if name == "targets" else getattr(settings, name)) not in (None, stored[name]):
            raise UsageError(f"{flag(name)} comes from {adapter.folder}, which has {stored[name]}; leave it out")
    method = adapter.record.quantization.method if adapter.record else "none"
    if method == "none" or settings.quantization or not adapter.record:
        return settings
    return dataclasses.replace(settings, quant=method, dtype=settings.dtype or adapter.record.quantization.dtype)


def resume_adapter(base: Any, adapter: LoraAdapter) -> Any:
    """`base` with the adapter on it, ready to train and to be saved whole again."""
    layers = (base.get_input_embeddings(), base.get_output_embeddings())
    saved = tuple(f"{name}." for name, module in base.named_modules() if any(module is layer for layer in layers))
    saves_biases = adapter.settings.fields.get("bias") not in (None, "none")
    for name, tensor in adapter.overwrites.items():
        if not name.startswith(saved) and not (saves_biases and name.endswith(".bias")):
            raise UsageError(f"{tensor.label} would be lost by training on. Merge the adapter, and tune the result")
    return attach_for_training(base, adapter)


def brings_embeddings(adapter: LoraAdapter | None) -> bool:
    return adapter is not None and any(not name.endswith(".bias") for name in adapter.overwrites)
