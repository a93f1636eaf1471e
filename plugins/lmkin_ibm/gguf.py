"""Granite in llama.cpp: its Llama with four scales."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmkin import ExportMapping, ExportTarget, hookimpl
from lmkin.architecture import GGUF_NAMES, Architecture

_SCALES = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.scale": "attention_multiplier",
    "logit_scale": "logits_scaling",
}
_TURNS, _TURNS_BY_BLOCK = "rope.scaling.finetuned", "attention.rope_pattern"
_CLASSES = ("Granite", "GraniteMoe", "GraniteMoeShared", "GraniteMoeHybrid")


@hookimpl
def export_mapping(model_type: str) -> ExportMapping:
    return ExportMapping(gguf_type="granite_swa" if model_type.endswith("swa") else None, huge_inputs=True)


@hookimpl
def export_targets() -> list[ExportTarget]:
    def target(name: str, needs: tuple[str, ...], features: tuple[str, ...]) -> ExportTarget:
        scales = ("embedding_scale", "residual_scale", "logit_scale", "position_divisor", "yarn", "amplitude")
        return ExportTarget(
            to="gguf",
            name=name,
            interleaved=True,
            needs=("attention_scale", *needs),
            features=(*scales, "own_head_dim", "qkv_bias", "out_bias", "shared_expert", "own_blocks", *features),
            settings=lambda network: {f"{name}.{key}": value for key, value in _settings(network).items()},
            refusal=_refusal,
            reopen=_reopen,
            general=True,
        )

    # Unlike granitemoe, these can do without positions.
    any_kind = ("mlp_bias", "no_positions", "experts")
    sliding = target("granite_swa", ("sinks", "windows"), (*any_kind, "unlike_blocks"))
    names = replace(GGUF_NAMES, shared_gate_up=GGUF_NAMES.shared_gate_up[1:])
    return [
        target("granite", (), any_kind),
        target("granitemoe", ("experts",), ()),
        replace(sliding, names=names, window_period=4, general=False),
    ]


def _settings(network: Architecture) -> dict[str, Any]:
    attention = network.attentions[0].score_scale
    scales = (network.embedding_scale, network.residual_scale, attention, 1 / network.logit_scale)
    turns = [bool(one.positions) for one in network.attentions.values()]
    # As in the converter's files, the key also marks a dense Granite 4.0, whose adapters name a fused MLP.
    is_usual = turns[0] and len(network.names.gate_up) > 1
    positions = {_TURNS_BY_BLOCK: turns} if network.attentions[0].sinks else {} if is_usual else {_TURNS: turns[0]}
    return {**dict(zip(_SCALES, map(float, scales), strict=True)), **positions}


def _refusal(network: Architecture) -> str | None:
    if not network.attentions[0].sinks and len({one.positions for one in network.attentions.values()}) > 1:
        return "llama.cpp's Granite has the same positions in every block."
    if any("mlp_bias" in one.features(network) or not one.experts.renormalized for one in network.mixtures.values()):
        return "llama.cpp's experts have no biases, and their chosen weights always add up to 1."
    return None


def _reopen(config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """As the simplest of transformers' classes that computes it and has its layers' names."""
    usual = {"attention_multiplier": config["head_dim"] ** -0.5}
    config |= {own: metadata.get(key) or usual.get(own, 1.0) for key, own in _SCALES.items()}
    if config.pop("qkv_bias", False):
        config["attention_bias"] = True
    has_experts = "num_local_experts" in config
    shared = metadata.get("expert_shared_feed_forward_length", 0) if has_experts else 0
    title = _CLASSES[has_experts + bool(shared)]
    if shared:
        config["shared_intermediate_size"] = shared
    if config["model_type"] == "granite_swa":
        turns = metadata.get(_TURNS_BY_BLOCK, [True] * config["num_hidden_layers"])
        config["layer_rope_theta"] = [config["rope_theta"] if one else 0 for one in turns]
        title = _CLASSES[has_experts]
        return config | {"model_type": f"{title.lower()}_swa", "architectures": [f"{title}SWAForCausalLM"]}
    if not (turns := metadata.get(_TURNS, True)) or (_TURNS in metadata and not has_experts):
        title, kinds = _CLASSES[-1], ["attention"] * config["num_hidden_layers"]
        config |= {"position_embedding_type": "rope" if turns else "nope", "layer_types": kinds, "mamba_n_heads": 1}
        config["shared_intermediate_size"] = shared if has_experts else config["intermediate_size"]
        config = {"num_local_experts": 0, "num_experts_per_tok": 0} | config
    return config | {"model_type": title.lower(), "architectures": [f"{title}ForCausalLM"]}
