"""The adapters of a merge, and whether they belong together."""

import dataclasses
import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lmkin.adapters import lora_config
from lmkin.adapters.lora_config import REBUILT_STARTS
from lmkin.adapters.peft_adapter import LoraAdapter
from lmkin.adapters.record import AdapterRecord, BaseQuantization, read_record
from lmkin.adapters.swift import config_folder
from lmkin.errors import CheckpointError, UsageError
from lmkin.hubs import fetch_adapter
from lmkin.merging.paddle import adapter as paddle_adapter
from lmkin.merging.paddle.adapter import PaddleAdapter
from lmkin.weights.encoding import Weights

logger = logging.getLogger(__name__)

AdapterName = str | os.PathLike[str]


@dataclass(frozen=True)
class WeightedAdapter:
    adapter: LoraAdapter | PaddleAdapter
    weight: float
    record: AdapterRecord | None

    @property
    def is_paddle(self) -> bool:
        return isinstance(self.adapter, PaddleAdapter)


def parse_weights(adapters: AdapterName | Mapping[AdapterName, float]) -> dict[AdapterName, float]:
    if isinstance(adapters, str | os.PathLike):
        return {adapters: 1.0}
    if not isinstance(adapters, Mapping) or not adapters:
        raise UsageError("give one adapter, or several with their weights as {adapter: weight, ...}")
    for name, weight in adapters.items():
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not math.isfinite(weight):
            raise UsageError(f"the weight of {name} must be a number, such as 0.5 or -1, not {weight!r}")
    return {name: float(weight) for name, weight in adapters.items()}


def open_adapters(weights: Mapping[AdapterName, float], hub: str | None) -> list[WeightedAdapter]:
    folders = [(fetch_adapter(name, hub=hub), weight) for name, weight in weights.items()]
    seen: set[Path] = set()
    for folder, _ in folders:
        if folder.resolve() in seen:
            raise UsageError(f"{folder} is given twice; give it once, with the sum of its weights")
        seen.add(folder.resolve())
    opened = [WeightedAdapter(_open(folder), weight, read_record(folder)) for folder, weight in folders]
    if len({type(one.adapter) for one in opened}) > 1:
        raise UsageError("adapters of peft and of PaddleNLP cannot be merged together; merge them one after the other")
    for one in opened:
        adapter, is_alone = one.adapter, len(opened) == 1
        took_from_base = adapter.pissa if isinstance(adapter, PaddleAdapter) else adapter.start in REBUILT_STARTS
        if took_from_base and (one.weight != 1 or not is_alone):
            raise UsageError(
                f"{adapter.folder} holds a part of its base, as PiSSA and OLoRA adapters do, so it cannot be weighted "
                "or combined. Save it with path_initial_model_for_weight_conversion, which makes it a plain LoRA"
            )
        if isinstance(adapter, LoraAdapter) and not is_alone:
            _refuse_what_does_not_add_up(adapter, [other.adapter for other in opened if other is not one])
    return opened


def _open(folder: Path) -> LoraAdapter | PaddleAdapter:
    if (config_folder(folder) / lora_config.CONFIG_FILE).exists():
        return LoraAdapter(folder)
    if (folder / paddle_adapter.CONFIG_FILE).exists():
        return PaddleAdapter(folder)
    hint = " It holds a model: the order is BASE ADAPTER OUT." if (folder / "config.json").exists() else ""
    raise CheckpointError(
        f"{folder} is not an adapter: it has neither {lora_config.CONFIG_FILE} nor {paddle_adapter.CONFIG_FILE}.{hint}"
    )


def _refuse_what_does_not_add_up(adapter: LoraAdapter, others: Sequence[LoraAdapter | PaddleAdapter]) -> None:
    if adapter.config.replication:
        raise UsageError(f"{adapter.folder} has layer_replication, so its layers are not the others'; merge it alone")
    for other in others if adapter.config.use_dora else ():
        if isinstance(other, LoraAdapter) and other.config.lora_bias:
            raise UsageError(
                f"the DoRA in {adapter.folder} would rescale the lora_bias of {other.folder}; merge them apart"
            )


def training_quantization(base: Weights, adapters: Sequence[WeightedAdapter], asked: str) -> BaseQuantization:
    """How the base that all these adapters go on is to be quantised."""
    found = [(one.adapter.folder, _quantization_of(base, one, asked)) for one in adapters]
    for folder, quantization in found[1:]:
        first = found[0][1]
        if quantization.method != first.method or (
            asked == "auto" and first.method != "none" and quantization != first
        ):
            raise UsageError(
                f"{found[0][0]} and {folder} were trained on bases that were quantised differently ({first.method} and "
                f"{quantization.method}), so no base suits both exactly. Choose one with --base-quant"
            )
    return found[0][1]


def _quantization_of(base: Weights, one: WeightedAdapter, asked: str) -> BaseQuantization:
    record = one.record
    base_name = one.adapter.config.base_name if isinstance(one.adapter, LoraAdapter) else ""
    recorded = record.quantization if record else BaseQuantization()
    method = recorded.method if asked == "auto" else asked
    if base.stored_quant and method not in ("none", base.stored_quant):
        raise UsageError(
            f"{base.name} is stored as {base.stored_quant}, but base_quant is {method}; use the float base"
        )
    if record and method != recorded.method:
        logger.warning("The adapter's record says base_quant %s; merging with %s as asked", recorded.method, method)
    if not record and asked == "auto" and not base.stored_quant and _is_quantized_twin(base_name, base):
        raise UsageError(
            f"{one.adapter.folder} was trained on {base_name}, which is quantised, and {base.name} is not. Give that "
            "model as the base, or say how to quantise this one with --base-quant nf4, fp4, int8 or none"
        )
    if not record and asked == "auto" and not base.stored_quant:
        logger.info("The adapter has no record of its base. If it was trained with QLoRA, pass --base-quant.")
    if recorded.method == "none":
        recorded = BaseQuantization(dtype=recorded.dtype)
    return dataclasses.replace(recorded, method=method)


def _is_quantized_twin(trained_on: str, base: Weights) -> bool:
    """By the way in which bitsandbytes checkpoints are named on the hubs."""
    return trained_on != base.name and bool(re.search(r"bnb[-_]?([48]bit|nf4|fp4|int8)", trained_on.lower()))
