"""Gemma 4 in llama.cpp. A file's usual keys are about the blocks that see all tokens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmkin import ExportMapping, ExportTarget, hookimpl
from lmkin.architecture import GGUF_NAMES, Architecture, Mixture, Mlp
from lmkin.errors import CheckpointError

_SHARING, _LAYER_INPUT = "attention.shared_kv_layers", "embedding_length_per_layer_input"
_KV_HEADS, _WIDTHS, _SOFTCAP = "attention.head_count_kv", "feed_forward_length", "final_logit_softcapping"
_NEAR_SIZES = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")


@hookimpl
def export_mapping() -> ExportMapping:
    marks = (
        "<|channel>",
        "<channel|>",
        "<|tool_call>",
        "<tool_call|>",
        "<|tool_response>",
        "<tool_response|>",
        '<|"|>',
    )
    return ExportMapping(gguf_type="gemma4", gguf_visible=marks)


@hookimpl
def gguf_splitters() -> dict[str, tuple[str, ...]]:
    return {"gemma4": ("byte_fallback",)}


@hookimpl
def export_targets() -> list[ExportTarget]:
    every = ("post_norms", "qk_norms", "value_norm", "block_scale", "activation", "attention_scale", "embedding_scale")
    blocks = ("own_blocks", "unlike_blocks", "own_head_dim", "keys_from", "keys_as_values", "layer_input")
    experts = ("experts", "shared_expert", "own_norms", "expert_scales")
    return [
        ExportTarget(
            to="gguf",
            name="gemma4",
            names=replace(GGUF_NAMES, shared_gate_up=GGUF_NAMES.gate_up, shared_down=GGUF_NAMES.down),
            needs=(*every, "windows", "turning_pairs"),
            features=(*blocks, *experts, "window_positions", "logit_softcap"),
            window_period=6,
            settings=lambda network: {f"gemma4.{key}": value for key, value in _settings(network).items()},
            refusal=_refusal,
            reopen=_reopen,
        )
    ]


def _settings(network: Architecture) -> dict[str, Any]:
    attentions = network.attentions.values()
    parts = (block.feed_forward for block in network.blocks)
    mlps = (part.shared_expert if isinstance(part, Mixture) else part for part in parts)
    return dict.fromkeys(_NEAR_SIZES, next(one.head_dim for one in attentions if one.window)) | {
        _KV_HEADS: [one.num_kv_heads for one in attentions],
        _WIDTHS: [mlp.mlp_size for mlp in mlps if isinstance(mlp, Mlp)],
        _SHARING: sum(one.keys_from is not None for one in attentions),
        _LAYER_INPUT: getattr(network.blocks[0].layer_input, "size", 0),
        _SOFTCAP: float(network.logit_softcap),  # Without the key, llama.cpp takes 30.
    }


def _refusal(network: Architecture) -> str | None:
    attentions = network.attentions.values()
    owners = sum(one.keys_from is None for one in attentions)
    if network.activation != "gelu_tanh":
        return "llama.cpp's Gemma always has the tanh GELU."
    if len({(one.window, one.head_dim) for one in attentions}) > 2:
        return "llama.cpp's Gemma has one head_dim for the blocks with a window, and one for the others."
    if any(one.keys_from not in (None, owners - (2 if one.window else 1)) for one in attentions):
        return "llama.cpp's Gemma shares keys only if num_kv_shared_layers follow a sliding and then a full block."
    if any(one.window and one.rotary and one.rotary.turning_pairs is not None for one in attentions):
        return "llama.cpp's Gemma turns all of a head in the blocks that have a window."
    return None


def _reopen(config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    layers, slides = config["num_hidden_layers"], [kind == "sliding_attention" for kind in config["layer_types"]]
    heads, widths = (
        [metadata[key]] * layers if isinstance(metadata[key], int) else list(metadata[key])
        for key in (_KV_HEADS, _WIDTHS)
    )
    near_size, far = metadata[_NEAR_SIZES[0]], config.pop("rope_scaling", {"rope_type": "default"})
    if any(metadata.get(key, near_size) != near_size for key in _NEAR_SIZES):
        raise CheckpointError(f"The file's {', '.join(_NEAR_SIZES)} differ, which no Gemma 4 of transformers' can.")
    sizes = [
        {"head_dim": near_size if slides[index] else config["head_dim"], "num_key_value_heads": heads[index]}
        for index in range(layers)
    ]
    usual = sizes[any(slides) and slides.index(True)]
    near = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base_swa", 10000.0)}
    config |= usual | {
        "per_layer_config": {str(index): own for index, own in enumerate(sizes) if own != usual},
        "rope_parameters": {
            "sliding_attention": near,
            "full_attention": far | {"rope_theta": config.pop("rope_theta")},
        },
        "num_kv_shared_layers": metadata.get(_SHARING, 0),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": metadata[_LAYER_INPUT],
        "vocab_size_per_layer_input": config["vocab_size"],
        _SOFTCAP: metadata.get(_SOFTCAP, 30.0) or None,
    }
    if "num_local_experts" in config:
        config["num_experts"], config["top_k_experts"] = map(config.pop, ("num_local_experts", "num_experts_per_tok"))
        config |= {"enable_moe_block": True, "moe_intermediate_size": metadata["expert_feed_forward_length"]}
    return config | {"model_type": "gemma4_text", "architectures": ["Gemma4ForCausalLM"]}
