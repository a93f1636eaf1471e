"""Gemma 4: wider heads in the blocks that see all tokens, and in the small models shared keys and layer inputs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmkin import Catalog, hookimpl
from lmkin.architecture import (
    Architecture,
    Attention,
    Block,
    Experts,
    LayerInput,
    Mixture,
    Mlp,
    ModuleNames,
    full_attention,
    llama_style,
    read_rotary,
    require,
    size,
    unwrapped,
    wrapped,
)
from lmkin.errors import CheckpointError
from lmkin_gemma4.gguf import export_mapping as export_mapping
from lmkin_gemma4.gguf import export_targets as export_targets
from lmkin_gemma4.gguf import gguf_splitters as gguf_splitters

_MODELS = {
    "E2B": ("gemma4", 5.12),
    "E4B": ("gemma4", 8.0),
    "12B": ("gemma4_unified", 12.0),
    "26B-A4B": ("gemma4", 26.5),
    "31B": ("gemma4", 32.7),
}
_TYPES = ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
model_specs, resolve_model_id, identify_model = Catalog(
    family="Gemma 4",
    generic={kind: kind.replace("_", "-") for kind in _TYPES},
    models={f"google/gemma-4-{scale}{ending}": _MODELS[scale] for scale in _MODELS for ending in ("", "-it")},
    overflows_float16=True,
).hooks

_TOWERS = ("vision_tower", "embed_vision", "vision_embedder", "audio_tower", "embed_audio")
_NAMES = ModuleNames(
    attention_post_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_post_norm="post_feedforward_layernorm",
    router="router.proj",
    experts="experts",
    expert_files="stacks",
    shared_gate_up=("mlp.gate_proj", "mlp.up_proj"),
    shared_down="mlp.down_proj",
)
_DEFAULTS = {
    "vocab_size": 262144,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_KNOWN = (
    *("hidden_activation", "final_logit_softcapping", "per_layer_config", "enable_moe_block", "num_experts"),
    *("top_k_experts", "moe_intermediate_size", "expert_intermediate_size"),
)


@hookimpl
def sample_config(model_type: str) -> dict[str, Any]:
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 256}
    return {"vocab_size": 262144} | (experts if "b-a" in model_type else {})


@hookimpl
def ollama_parsers() -> dict[str, tuple[str, ...]]:
    return {"gemma4": ("<|tool_call>", '<|"|>', "<turn|>")}


@hookimpl
def describe_decoder(config: Mapping[str, Any]) -> Architecture:
    kind = config["model_type"]
    if kind.endswith("_text"):
        return unwrapped(_text(config, kind))
    return wrapped(config, lambda text: _text(text, kind), *_TOWERS)


def _text(config: Mapping[str, Any], kind: str) -> Architecture:
    # With "vision", only the tokens of an image see each other.
    require(config, use_bidirectional_attention="vision", rope_scaling=None, partial_rotary_factor=None)
    require(config, mlp_bias=False)
    if "unified" in kind:
        require(config, enable_moe_block=False, hidden_size_per_layer_input=0)
        own = {"max_position_embeddings": 262144, "sliding_window": 1024}
    else:
        own = {"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256}
    config = {**_DEFAULTS, **own, **config}
    network = llama_style(
        {**config, "hidden_act": config["hidden_activation"]},
        known=_KNOWN,
        positions=None,
        windows=(),
        qk_norms=True,
        post_norms=True,
        attention_scale=1.0,
        embedding_scale=size(config, "hidden_size") ** 0.5,
        logit_softcap=config.get("final_logit_softcapping") or 0.0,
    )
    attentions, layer_input = _attentions(config, network.attentions[0]), None
    if config.get("hidden_size_per_layer_input"):
        require({"vocab_size_per_layer_input": 262144, **config}, vocab_size_per_layer_input=network.vocab_size)
        layer_input = LayerInput(size=size(config, "hidden_size_per_layer_input"), activation=network.activation)

    def block(index: int, usual: Block) -> Block:
        is_wide = config.get("use_double_wide_mlp") and attentions[index].keys_from is not None
        mlp = Mlp(mlp_size=network.mlp_size * (2 if is_wide else 1), activation=network.activation)
        feed_forward = _mixture(config, mlp) if config.get("enable_moe_block") else mlp
        return replace(
            usual, mixer=attentions[index], feed_forward=feed_forward, layer_input=layer_input, block_scale=True
        )

    # The published files also hold keys and values for the blocks that share another's.
    sharing = "|".join(str(index) for index, one in enumerate(attentions) if one.keys_from is not None)
    names = replace(_NAMES, unused=(rf".*\.layers\.({sharing})\.self_attn\.[kv]_",) if sharing else ())
    return replace(network.with_blocks(block), names=names)


def _attentions(config: Mapping[str, Any], usual: Attention) -> list[Attention]:
    full = [*full_attention(config, usual=lambda index: index % 6 == 5)[:-1], True]
    owners = len(full) - (size(config, "num_kv_shared_layers") if config.get("num_kv_shared_layers") else 0)
    lenders = {is_full: index for index, is_full in enumerate(full) if index < owners}
    if lenders.keys() != set(full):
        raise CheckpointError("In config.json, num_kv_shared_layers leaves some blocks no keys to share.")
    attentions = []
    for index, (is_full, sizes) in enumerate(zip(full, _head_sizes(config, full), strict=True)):
        rope = (config.get("rope_parameters") or _ROPES).get("full_attention" if is_full else "sliding_attention")
        if not isinstance(rope, dict) or "rope_theta" not in rope:
            raise CheckpointError("In config.json, rope_parameters needs a rope_theta for each layer type.")
        if rope.get("rope_type") != "proportional":
            require(rope, partial_rotary_factor=1.0, truncate=True)
        head_dim, is_owner = size(sizes, "head_dim"), index < owners
        attentions.append(
            replace(
                usual,
                head_dim=head_dim,
                num_kv_heads=size(sizes, "num_key_value_heads"),
                positions=read_rotary({**config, "rope_parameters": rope}, head_dim),
                window=None if is_full else size(config, "sliding_window"),
                value_norm=is_owner,
                keys_as_values=bool(is_owner and is_full and config.get("attention_k_eq_v")),
                keys_from=None if is_owner else lenders[is_full],
            )
        )
    return attentions


def _head_sizes(config: Mapping[str, Any], full: list[bool]) -> list[dict[str, Any]]:
    """As published, or block by block as transformers saves them."""
    usual = {key: config[key] for key in ("head_dim", "num_key_value_heads")}
    if "per_layer_config" not in config:
        heads = config.get("attention_k_eq_v") and config.get("num_global_key_value_heads")
        wide = {"head_dim": config["global_head_dim"], "num_key_value_heads": heads or usual["num_key_value_heads"]}
        return [wide if is_full else usual for is_full in full]
    listed = {int(index): own for index, own in (config["per_layer_config"] or {}).items()}
    for own in listed.values():
        require(own, **dict.fromkeys(own.keys() - usual.keys()))
    return [usual | listed.get(index, {}) for index in range(len(full))]


def _mixture(config: Mapping[str, Any], mlp: Mlp) -> Mixture:
    return Mixture(
        experts=Experts(count=size(config, "num_experts"), chosen=size(config, "top_k_experts"), expert_scales=True),
        mlp=replace(mlp, mlp_size=size(config, "moe_intermediate_size")),
        shared_expert=mlp,
        own_norms=True,
    )
