"""Qwen 3.5 and Qwen3-Next in llama.cpp."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmkin import ExportMapping, ExportTarget, hookimpl
from lmkin.architecture import GGUF_NAMES, Architecture, GatedDelta

# For each key of a file, its field of `GatedDelta` and its key in config.json.
_DELTA = {
    "ssm.conv_kernel": ("taps", "linear_conv_kernel_dim"),
    "ssm.state_size": ("key_dim", "linear_key_head_dim"),
    "ssm.group_count": ("key_heads", "linear_num_key_heads"),
    "ssm.time_step_rank": ("value_heads", "linear_num_value_heads"),
}
_TYPES = {
    "qwen35": ("qwen3_5_text", "Qwen3_5"),
    "qwen35moe": ("qwen3_5_moe_text", "Qwen3_5Moe"),
    "qwen3next": ("qwen3_next", "Qwen3Next"),
}
_INTERVAL, _SECTIONS = "full_attention_interval", "rope.dimension_sections"
_NAMES = replace(GGUF_NAMES, mlp_norm="post_attention_norm")
_NEEDS = ("gated_delta", "gated_output", "qk_norms", "own_blocks")
_EXPERTS = ("experts", "shared_expert", "shared_router")


@hookimpl
def export_mapping(model_type: str) -> ExportMapping | None:
    return ExportMapping(gguf_type="qwen3next") if "next" in model_type else None


@hookimpl
def export_targets() -> list[ExportTarget]:
    def target(name: str, **own: Any) -> ExportTarget:
        return ExportTarget(
            to="gguf",
            name=name,
            features=("partial_rotary", "own_head_dim", "position_divisor", "yarn", "amplitude"),
            settings=lambda network: {f"{name}.{key}": value for key, value in _settings(name, network).items()},
            refusal=_refusal,
            reopen=_reopen,
            **own,
        )

    return [
        target("qwen35", names=_NAMES, needs=_NEEDS, tiled_heads=True, general=True),
        target("qwen35moe", names=_NAMES, needs=_NEEDS + _EXPERTS, tiled_heads=True, general=True),
        target("qwen3next", names=replace(_NAMES, delta_ba=("ssm_ba",)), needs=_NEEDS + _EXPERTS),
    ]


def _delta(network: Architecture) -> GatedDelta:
    return next(block.mixer for block in network.blocks if isinstance(block.mixer, GatedDelta))


def _settings(name: str, network: Architecture) -> dict[str, Any]:
    delta, pairs = _delta(network), network.rotaries[0].dims // 2
    return {key: getattr(delta, field) for key, (field, _) in _DELTA.items()} | {
        "ssm.inner_size": delta.value_heads * delta.value_dim,
        _INTERVAL: min(network.attentions) + 1,
        # The pairs go to an image's three axes in turn. Any that were left for the fourth would not turn.
        _SECTIONS: None if name == "qwen3next" else [*(len(range(axis, pairs, 3)) for axis in range(3)), 0],
    }


def _refusal(network: Architecture) -> str | None:
    delta, first = _delta(network), min(network.attentions)
    if delta.key_dim != delta.value_dim:
        return "llama.cpp needs linear_key_head_dim and linear_value_head_dim to be the same."
    if list(network.attentions) != list(range(first, network.num_layers, first + 1)):
        return "llama.cpp needs the blocks of full attention in layer_types at even intervals."
    if not all(one.experts.renormalized for one in network.mixtures.values()):
        return "llama.cpp always scales the chosen experts' weights to add up to 1, and norm_topk_prob is off."
    return None


def _reopen(config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    (kind, title), layers = _TYPES[config["model_type"]], config["num_hidden_layers"]
    metadata.get(_SECTIONS)  # Text has the same position on every axis.
    usual = [number % metadata.get(_INTERVAL, 4) for number in range(1, layers + 1)]
    recurrent = list(metadata.get("attention.recurrent_layers", usual))[:layers]
    config |= {own: metadata[key] for key, (_, own) in _DELTA.items()} | {
        "linear_value_head_dim": metadata["ssm.inner_size"] // metadata["ssm.time_step_rank"],
        "layer_types": ["linear_attention" if one else "full_attention" for one in recurrent],
        "partial_rotary_factor": config.get("partial_rotary_factor", 1.0),
    }
    if "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
        config["moe_intermediate_size"] = metadata["expert_feed_forward_length"]
        config["shared_expert_intermediate_size"] = metadata["expert_shared_feed_forward_length"]
    return config | {"model_type": kind, "architectures": [f"{title}ForCausalLM"]}


@hookimpl
def gguf_splitters() -> dict[str, tuple[str, ...]]:
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    return {"qwen35": (words + r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",)}
