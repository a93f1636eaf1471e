"""Liquid's LFM2 and LFM2.5: short convolutions between blocks of attention, and mixtures with a sigmoid router."""

from collections.abc import Mapping
from typing import Any

from lmkin import Catalog, hookimpl
from lmkin.architecture import (
    Architecture,
    Block,
    Experts,
    Mixture,
    Mlp,
    ModuleNames,
    ShortConv,
    full_attention,
    llama_style,
    require,
    size,
    wrapped,
)
from lmkin_lfm.gguf import export_targets as export_targets

_MODELS = {
    **dict.fromkeys(("LFM2-350M", "LFM2.5-350M-Base", "LFM2.5-350M"), ("lfm2", 0.354)),
    "LFM2-700M": ("lfm2", 0.742),
    **dict.fromkeys(("LFM2-1.2B", "LFM2.5-1.2B-Base", "LFM2.5-1.2B-Instruct", "LFM2.5-1.2B-Thinking"), ("lfm2", 1.17)),
    "LFM2-2.6B": ("lfm2", 2.57),
    "LFM2-8B-A1B": ("lfm2_moe", 8.34),
    "LFM2-24B-A2B": ("lfm2_moe", 23.8),
}
_ON_MODELSCOPE = ("LiquidAI/LFM2-350M", "LiquidAI/LFM2.5-1.2B-Instruct", "LiquidAI/LFM2.5-1.2B-Thinking")
model_specs, resolve_model_id, identify_model = Catalog(
    family="LFM2",
    generic={"lfm2": "lfm2", "lfm2_moe": "lfm2-moe", "lfm2_vl": "lfm2-vl"},
    models={f"LiquidAI/{title}": facts for title, facts in _MODELS.items()},
    on_modelscope={one: one for one in _ON_MODELSCOPE}.get,
).hooks

_NAMES = ModuleNames(
    final_norm="model.embedding_norm",
    attention_norm="operator_norm",
    attention_out="self_attn.out_proj",
    q_norm="self_attn.q_layernorm",
    k_norm="self_attn.k_layernorm",
    mlp_norm="ffn_norm",
    gate_up=("feed_forward.w1", "feed_forward.w3"),
    down="feed_forward.w2",
    router="feed_forward.gate",
    choice_bias="feed_forward.expert_bias",
    experts="feed_forward.experts",
    expert_gate_up=("w1", "w3"),
    expert_down="w2",
)
_DEFAULTS = {
    "vocab_size": 65536,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_bias": False,
    "conv_L_cache": 3,
}
_WIDTH = {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256}
_EXPERTS = {"moe_intermediate_size": 1792, "num_experts": 32, "num_experts_per_tok": 4, "num_dense_layers": 2}
_ROUTING = {"use_expert_bias": True, "routed_scaling_factor": 1.0, "norm_topk_prob": True}
_OF_TRAINING = ("block_mlp_init_scale", "block_out_init_scale", "block_norm_eps")


@hookimpl
def sample_config() -> dict[str, Any]:
    return {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}


@hookimpl
def ollama_parsers() -> dict[str, tuple[str, ...]]:
    return {"lfm2": ("<|tool_call_start|>", "<|im_end|>")}


@hookimpl
def describe_decoder(config: Mapping[str, Any]) -> Architecture:
    if config["model_type"] == "lfm2_vl":
        return wrapped({"tie_word_embeddings": True, **config}, _text, "vision_tower", "multi_modal_projector")
    return _text({**config, "tie_word_embeddings": config["tie_embedding"]} if "tie_embedding" in config else config)


def _text(config: Mapping[str, Any]) -> Architecture:
    require(config, partial_rotary_factor=1.0, hidden_act="silu", attention_bias=False, mlp_bias=False)
    require(config, block_use_swiglu=True, use_pos_enc=True)
    has_experts = config.get("model_type") == "lfm2_moe"
    own = {**_EXPERTS, **_ROUTING} if has_experts else _WIDTH
    config = {**_DEFAULTS, **own, **config}
    network = llama_style(
        config,
        known=(*_DEFAULTS, *own, *_OF_TRAINING),
        names=_NAMES,
        norm_eps=config["norm_eps"],
        qk_norms=True,
        windows=(),
        mlp_size=size(config, "intermediate_size") if has_experts else _width(config),
    )
    conv = ShortConv(
        channels=network.hidden_size, taps=size(config, "conv_L_cache"), conv_bias=bool(config["conv_bias"])
    )
    listed = config.get("full_attn_idxs")
    full = full_attention(config, "conv", usual=lambda index: listed is None or index in listed)

    def block(index: int, usual: Block) -> Block:
        feed_forward = _mixture(config) if has_experts and index >= config["num_dense_layers"] else usual.feed_forward
        return Block(mixer=usual.mixer if full[index] else conv, feed_forward=feed_forward)

    return network.with_blocks(block)


def _width(config: Mapping[str, Any]) -> int:
    width = size(config, "block_ff_dim", "intermediate_size")
    if not config["block_auto_adjust_ff_dim"]:
        return width
    if config["block_ffn_dim_multiplier"] is None:
        return 2 * width // 3
    width = int(config["block_ffn_dim_multiplier"] * (2 * width // 3))
    return width + -width % size(config, "block_multiple_of")


def _mixture(config: Mapping[str, Any]) -> Mixture:
    experts = Experts(
        count=size(config, "num_experts"),
        chosen=size(config, "num_experts_per_tok"),
        renormalized=bool(config["norm_topk_prob"]),
        sigmoid_router=True,
        choice_bias=bool(config["use_expert_bias"]),
        routed_scale=config["routed_scaling_factor"],
    )
    return Mixture(experts=experts, mlp=Mlp(mlp_size=size(config, "moe_intermediate_size")))
