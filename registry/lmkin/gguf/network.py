"""A network as a file's keys, and back as a config.json. A target's `settings` and `reopen` add what is its own."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lmkin.architecture import GGUF_NAMES, Architecture, Attention, Mlp, Rotary
from lmkin.errors import CheckpointError, UsageError
from lmkin.gguf.blocks import far_positions, window_config, window_keys
from lmkin.gguf.header import StoredTensor, gguf_parts, read_gguf_header
from lmkin.gguf.metadata import Metadata
from lmkin.gguf.rotary import AMPLITUDE, rotary_config, rotary_keys
from lmkin.gguf.tensors import FUSED_EXPERTS, FUSED_QKV
from lmkin.hookspecs import ExportTarget

_VOCABULARY, _CONTEXT, _BLOCKS = "vocab_size", "context_length", "block_count"
_HIDDEN, _MLP, _EXPERT_MLP = "embedding_length", "feed_forward_length", "expert_feed_forward_length"
_HEADS, _KV_HEADS = "attention.head_count", "attention.head_count_kv"
_KEY_SIZE, _VALUE_SIZE = "attention.key_length", "attention.value_length"
_LAYER_NORM_EPS, _RMS_NORM_EPS = "attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"
_EXPERTS, _CHOSEN_EXPERTS, _SHARED_MLP = "expert_count", "expert_used_count", "expert_shared_feed_forward_length"
# The tensors say these, or they only record how the model was made.
_REDUNDANT = {_VOCABULARY, _MLP, _EXPERT_MLP, _SHARED_MLP, _VALUE_SIZE, "tensor_data_layout", "rope.scaling.finetuned"}
_FURTHER_BLOCKS = "nextn_predict_layers"
"""The last this many blocks predict further tokens, and play no part in the next one."""
_MAX_EXPERTS = 4096
# Keys with one of these words change what llama.cpp computes. Others describe the model, or concern other programs.
_SWITCH = re.compile("alibi|clamp|softcap|scale|scaling|expert|rope|residual")


def network_keys(architecture: Architecture, target: ExportTarget, context_length: int) -> dict[str, Any]:
    attention: Architecture | Attention = next(reversed(architecture.attentions.values()), architecture)
    mlps = (part for block in architecture.blocks if isinstance(part := block.feed_forward, Mlp))
    mixture = next(iter(architecture.mixtures.values()), None)
    keys: dict[str, Any] = {
        _VOCABULARY: architecture.vocab_size,
        _CONTEXT: context_length,
        _HIDDEN: architecture.hidden_size,
        _MLP: next(mlps, mixture.mlp if mixture else architecture).mlp_size,
        _BLOCKS: architecture.num_layers,
        _HEADS: attention.num_heads,
        _KV_HEADS: attention.num_kv_heads,
        _KEY_SIZE: attention.head_dim,
        _VALUE_SIZE: attention.head_dim,
        _LAYER_NORM_EPS if architecture.layer_norm else _RMS_NORM_EPS: float(architecture.norm_eps),
        "attn_logit_softcapping": float(attention.attention_softcap) or None,
        "final_logit_softcapping": float(architecture.logit_softcap) or None,
    }
    if isinstance(positions := far_positions(architecture), Rotary):
        keys |= rotary_keys(positions)
    keys |= window_keys(architecture, target)
    if mixture:
        keys |= {_EXPERTS: mixture.experts.count, _CHOSEN_EXPERTS: mixture.experts.chosen}
        keys |= {
            _EXPERT_MLP: mixture.mlp.mlp_size,
            _SHARED_MLP: mixture.shared_expert and mixture.shared_expert.mlp_size,
        }
    return {f"{target.name}.{key}": value for key, value in keys.items()} | dict(target.settings(architecture))


def target_of(file: Path, offered: Iterable[ExportTarget]) -> ExportTarget:
    """The architecture of llama.cpp that the file is in."""
    metadata = Metadata(file)
    if (kind := metadata.text("general.type", "model")) != "model":
        raise UsageError(f"{file} holds no language model: its general.type is {kind!r:.40}.")
    name = metadata.text("general.architecture")
    targets = {one.name: one for one in offered if one.to == "gguf"}
    if name not in targets:
        raise UsageError(
            f"{file} has the architecture {name!r:.40}, which no plugin knows. These are known: "
            f"{', '.join(sorted(targets))}. Use the model's transformers folder instead."
        )
    return targets[name]


def read_config(file: Path, target: ExportTarget) -> dict[str, Any]:
    metadata = Metadata(file, f"{target.name}.")
    tensors = {name: info for part in gguf_parts(file) for name, info in read_gguf_header(part).tensors.items()}
    try:
        config = {"model_type": target.name, **_llama_style(metadata, tensors)}
        config = dict(target.reopen(config | window_config(metadata, target, config["num_hidden_layers"]), metadata))
    except (LookupError, TypeError, ArithmeticError) as error:
        raise CheckpointError(f"{file} lacks a setting of {target.name}, or has a broken one: {error!r}") from None
    if AMPLITUDE in metadata.unread and metadata[AMPLITUDE] != 1:
        raise CheckpointError(f"{file} sets {AMPLITUDE} without a rotary scaling, which no config.json can say.")
    unread = sorted(key for key in metadata.unread - _REDUNDANT if _SWITCH.search(key) and metadata[key])
    if unread := unread + (["attention.causal"] if metadata.get("attention.causal") is False else []):
        raise CheckpointError(
            f"{file} sets {', '.join(unread):.300}, which lmkin cannot follow in a {target.name} model. Upgrade lmkin, "
            "or use the model's transformers folder."
        )
    return config


def _llama_style(metadata: Metadata, tensors: dict[str, StoredTensor]) -> dict[str, Any]:
    def rows_of(*names: str) -> int:
        found = [tensors[f"{name}.weight"].shape for name in names if f"{name}.weight" in tensors]
        if not found or len(found[0]) < 2:
            raise CheckpointError(f"{metadata.file} lacks the matrix {names[0]}.weight.")
        return found[0][-2]

    def in_first_block(*names: str) -> bool:
        return any(f"{GGUF_NAMES.blocks}.0.{name}" in tensors for name in names)

    def blocks_with(path: str) -> list[str]:
        ending = f".{path}.weight"
        return [name.removesuffix(ending) for name in tensors if name.endswith(ending)]

    hidden, heads = metadata.size(_HIDDEN), metadata.size(_HEADS)
    layers, head_dim = metadata.size(_BLOCKS), metadata.size(_KEY_SIZE, hidden // heads)
    if layers > len(tensors):
        raise CheckpointError(f"{metadata.file} claims {layers:,} blocks, but has only {len(tensors)} tensors.")
    if metadata.get(_FURTHER_BLOCKS):
        layers -= metadata.size(_FURTHER_BLOCKS)
        if layers < 1:
            raise metadata.wrong(_FURTHER_BLOCKS, f"less than its {_BLOCKS}")
    # Converters disagree on whether a fused gate and up count twice in feed_forward_length.
    gates = [f"{GGUF_NAMES.blocks}.0.{names[0]}" for names in (GGUF_NAMES.gate_up, GGUF_NAMES.expert_gate_up)]
    has_gate = any(f"{gate}.weight" in tensors for gate in gates)
    width = _EXPERT_MLP if _MLP not in metadata and blocks_with(FUSED_EXPERTS) else _MLP
    stored = {info.ggml_type or info.dtype for info in tensors.values() if len(info.shape) > 1}
    config = {
        "vocab_size": rows_of(GGUF_NAMES.embedding),
        "hidden_size": hidden,
        "intermediate_size": rows_of(*gates) if has_gate else metadata.size(width),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.size(_KV_HEADS, heads, first=True),
        "head_dim": head_dim,
        "max_position_embeddings": metadata.size(_CONTEXT),
        "tie_word_embeddings": f"{GGUF_NAMES.head}.weight" not in tensors,
        "torch_dtype": next((name for name in ("float16", "bfloat16") if stored - {"float32"} == {name}), "float32"),
    }
    if _LAYER_NORM_EPS not in metadata or _RMS_NORM_EPS in metadata:
        config["rms_norm_eps"] = metadata.number(_RMS_NORM_EPS)
    has_mlp_bias = in_first_block(f"{GGUF_NAMES.down}.bias")
    has_qkv_bias = in_first_block(f"{GGUF_NAMES.qkv[0]}.bias", f"{FUSED_QKV}.bias")
    has_out_bias = in_first_block(f"{GGUF_NAMES.attention_out}.bias") or (has_qkv_bias and has_mlp_bias)
    optional = {"attention_bias": has_out_bias, "qkv_bias": has_qkv_bias and not has_out_bias, "mlp_bias": has_mlp_bias}
    optional["attention_k_eq_v"] = len(blocks_with(GGUF_NAMES.qkv[1])) > len(blocks_with(GGUF_NAMES.qkv[2]))
    if metadata.get(_EXPERTS):
        config["num_local_experts"] = count = metadata.size(_EXPERTS)
        first = [*blocks_with(GGUF_NAMES.router), f"{GGUF_NAMES.blocks}.0"][0]
        if count > _MAX_EXPERTS or count != rows_of(f"{first}.{GGUF_NAMES.router}"):
            raise metadata.wrong(_EXPERTS, f"the number of its router's rows, which may be {_MAX_EXPERTS:,}")
        config["num_experts_per_tok"] = metadata.size(_CHOSEN_EXPERTS)
    config |= {key: True for key, holds in optional.items() if holds}
    return config | rotary_config(metadata, tensors, head_dim, metadata.size(_CONTEXT))
