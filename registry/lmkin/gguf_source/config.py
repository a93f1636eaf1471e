"""From a GGUF file's keys and list of tensors to a config.json, by way of the plugins' export targets."""

import logging
import math
from pathlib import Path
from typing import Any

from lmkin.architecture import GGUF_NAMES, Llama3Scaling, Rotary
from lmkin.checkpoints.gguf_header import gguf_parts, read_gguf_header
from lmkin.checkpoints.reader import mapped_rows
from lmkin.checkpoints.tensor_info import TensorInfo
from lmkin.errors import CheckpointError, UsageError
from lmkin.gguf_source.metadata import Metadata
from lmkin.hookspecs import ExportTarget
from lmkin.host import dispatch

logger = logging.getLogger(__name__)

Tensors = dict[str, TensorInfo]
ROTARY_TABLES = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
"""Tensors that belong in the config."""
_MAX_EXPERTS = 4096
_AMPLITUDE = "rope.scaling.attn_factor"
# The tensors say these, or they only record how the model was made.
_REDUNDANT = {
    *("vocab_size", "feed_forward_length", "expert_feed_forward_length", "attention.value_length"),
    *("tensor_data_layout", "rope.scaling.finetuned", "rope.scaling.original_context_length"),
}


def target_of(file: Path) -> ExportTarget:
    """The architecture of llama.cpp that the file is in."""
    metadata = Metadata(file)
    if (kind := metadata.text("general.type", "model")) != "model":
        raise UsageError(f"{file} holds no language model: its general.type is {kind!r:.40}.")
    name = metadata.text("general.architecture")
    targets = {one.name: one for answer in dispatch.ask_all("export_targets") for one in answer if one.to == "gguf"}
    if name not in targets:
        raise UsageError(
            f"{file} has the architecture {name!r:.40}, which no plugin knows. These are known: "
            f"{', '.join(sorted(targets))}. Use the model's transformers folder instead."
        )
    return targets[name]


def read_gguf_config(file: Path, *, warn: bool = False) -> dict[str, Any]:
    target = target_of(file)
    metadata = Metadata(file, f"{target.name}.")
    tensors = {name: info for part in gguf_parts(file) for name, info in read_gguf_header(part).tensors.items()}
    try:
        config = dict(target.reopen({"model_type": target.name, **_llama_style(metadata, tensors)}, metadata))
    except (KeyError, TypeError, ArithmeticError) as error:
        raise CheckpointError(f"{file} lacks a setting of {target.name}, or has a broken one: {error!r}") from None
    if _AMPLITUDE in metadata.unread and metadata[_AMPLITUDE] != 1:
        raise CheckpointError(f"{file} sets {_AMPLITUDE} without a rotary scaling, which no config.json can say.")
    if warn and (unread := sorted(key for key in metadata.unread - _REDUNDANT if metadata[key])):
        logger.warning("%s has settings that lmkin does not know, and so ignores: %.300s.", file, ", ".join(unread))
    return config


def _llama_style(metadata: Metadata, tensors: Tensors) -> dict[str, Any]:
    def rows_of(*names: str) -> int:
        found = [tensors[f"{name}.weight"].shape for name in names if f"{name}.weight" in tensors]
        if not found or len(found[0]) < 2:
            raise CheckpointError(f"{metadata.file} lacks the matrix {names[0]}.weight.")
        return found[0][-2]

    def in_first_block(*names: str) -> bool:
        return any(f"{GGUF_NAMES.blocks}.0.{name}" in tensors for name in names)

    hidden, heads = metadata.size("embedding_length"), metadata.size("attention.head_count")
    layers, head_dim = metadata.size("block_count"), metadata.size("attention.key_length", hidden // heads)
    if layers > len(tensors):
        raise CheckpointError(f"{metadata.file} claims {layers:,} blocks, but has only {len(tensors)} tensors.")
    # Converters disagree on whether a fused gate and up count twice in feed_forward_length.
    gates = [f"{GGUF_NAMES.blocks}.0.{names[0]}" for names in (GGUF_NAMES.gate_up, GGUF_NAMES.expert_gate_up)]
    has_gate = any(f"{gate}.weight" in tensors for gate in gates)
    stored = {info.ggml_type or info.dtype for info in tensors.values() if len(info.shape) > 1}
    config = {
        "vocab_size": rows_of(GGUF_NAMES.embedding),
        "hidden_size": hidden,
        "intermediate_size": rows_of(*gates) if has_gate else metadata.size("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": metadata.size("context_length"),
        "tie_word_embeddings": f"{GGUF_NAMES.head}.weight" not in tensors,
        "torch_dtype": next((name for name in ("float16", "bfloat16") if stored - {"float32"} == {name}), "float32"),
    }
    if "attention.layer_norm_epsilon" not in metadata or "attention.layer_norm_rms_epsilon" in metadata:
        config["rms_norm_eps"] = metadata.number("attention.layer_norm_rms_epsilon")
    has_out_bias = in_first_block(f"{GGUF_NAMES.attention_out}.bias")
    optional = {
        "attention_bias": has_out_bias,
        "qkv_bias": in_first_block("attn_q.bias", "attn_qkv.bias") and not has_out_bias,
        "mlp_bias": in_first_block(f"{GGUF_NAMES.down}.bias"),
    }
    if metadata.get("expert_count"):
        config["num_local_experts"] = count = metadata.size("expert_count")
        if count > _MAX_EXPERTS or count != rows_of(f"{GGUF_NAMES.blocks}.0.{GGUF_NAMES.router}"):
            raise metadata.wrong("expert_count", f"the number of its router's rows, which may be {_MAX_EXPERTS:,}")
        config["num_experts_per_tok"] = metadata.size("expert_used_count")
    return config | {key: True for key, holds in optional.items() if holds} | _rotary(metadata, tensors, head_dim)


def _rotary(metadata: Metadata, tensors: Tensors, head_dim: int) -> dict[str, Any]:
    dims, base = metadata.size("rope.dimension_count", head_dim), metadata.number("rope.freq_base", 10000.0)
    if dims > head_dim or base <= 1:
        raise CheckpointError(f"{metadata.file} turns {dims} of a head's {head_dim} dimensions with the base {base}.")
    config: dict[str, Any] = {"rope_theta": base}
    if dims != head_dim:
        config["partial_rotary_factor"] = dims / head_dim
    tables = [_table(tensors[name], name, dims) if name in tensors else None for name in ROTARY_TABLES]
    kind = metadata.text("rope.scaling.type", "linear")
    factor = metadata.number("rope.scaling.factor", metadata.number("rope.scale_linear", 1.0)) or 1.0
    amplitude = metadata.number(_AMPLITUDE, 1.0) if any(tables) or kind == "yarn" else 1.0
    longest = metadata.size("context_length")
    length = metadata.size("rope.scaling.original_context_length", longest)
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise CheckpointError(f"{metadata.file} has the rotary scaling {kind!r:.40}, which lmkin does not know.")
    is_stretched = factor != 1 and kind in ("linear", "yarn")
    if is_stretched and any(tables):
        raise CheckpointError(f"{metadata.file} combines two kinds of rotary scaling, which no config.json can say.")

    slowdowns, short, long = tables
    scaling: dict[str, Any]
    if slowdowns and amplitude == 1 and (llama3 := _as_llama3(slowdowns, Rotary(dims=dims, base=base))):
        scaling = {"rope_type": "llama3", "factor": llama3.factor, "original_max_position_embeddings": llama3.length}
        scaling |= {"low_freq_factor": llama3.low, "high_freq_factor": llama3.high}
    elif any(tables):
        scaling = {"rope_type": "longrope", "short_factor": slowdowns or short, "long_factor": slowdowns or long}
        scaling |= {"factor": max(longest / length, 1.0), "attention_factor": amplitude}
        scaling["original_max_position_embeddings"] = length
    elif kind == "yarn":
        scaling = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": length}
        scaling["beta_fast"] = metadata.number("rope.scaling.yarn_beta_fast", 32.0)
        scaling["beta_slow"] = metadata.number("rope.scaling.yarn_beta_slow", 1.0)
        if amplitude != 1:
            scaling["attention_factor"] = amplitude * (1 + 0.1 * math.log(max(factor, 1)))
    elif is_stretched:
        scaling = {"rope_type": "linear", "factor": factor}
    else:
        return config
    return config | {"rope_scaling": scaling}


def _table(info: TensorInfo, name: str, dims: int) -> list[float]:
    values = mapped_rows(info).tolist() if (info.shape, info.dtype) == ((dims // 2,), "float32") else []
    if not values or not all(0 < value < math.inf for value in values):
        raise CheckpointError(f"{name} in {info.file} is not {dims // 2} positive numbers in float32.")
    return values


def _as_llama3(slowdowns: list[float], plain: Rotary) -> Llama3Scaling | None:
    """The file has only the table. Long-rope can hold any table, but fewer tools follow it."""
    for length in (8192, *(2**power for power in range(3, 20))):
        scaling = Llama3Scaling(factor=round(max(slowdowns), 4), length=length)
        found = Rotary(dims=plain.dims, base=plain.base, llama3=scaling).slowdowns() if scaling.factor > 1 else ()
        if len(found) and all(math.isclose(*pair, rel_tol=1e-5) for pair in zip(found, slowdowns, strict=True)):
            return scaling
    return None
