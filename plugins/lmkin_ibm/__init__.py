"""IBM's Granite 3 and 4 without Mamba: a Llama with four multipliers, and mixtures with a shared expert."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmkin import Catalog, StockTokenizer, hookimpl
from lmkin.architecture import (
    Architecture,
    Block,
    Experts,
    Mlp,
    ModuleNames,
    full_attention,
    llama_style,
    require,
    size,
)
from lmkin.errors import CheckpointError
from lmkin_ibm.gguf import export_mapping as export_mapping
from lmkin_ibm.gguf import export_targets as export_targets

_THIRD = {"3.1-1b-a400m": ("granitemoe", 1.33), "3.1-3b-a800m": ("granitemoe", 3.3)}
_THIRD |= {"3.3-2b": ("granite", 2.53), "3.3-8b": ("granite", 8.17)}
_FOURTH = {"4.0-350m": ("granitemoehybrid", 0.352), "4.0-micro": ("granitemoehybrid", 3.4)}
_MODELS = {
    **{title + ending: _THIRD[title] for title in _THIRD for ending in ("-base", "-instruct")},
    **{title + ending: _FOURTH[title] for title in _FOURTH for ending in ("-base", "")},
    **{f"4.1-{scale}": ("granite", billions) for scale, billions in (("3b", 3.4), ("8b", 8.79), ("30b", 28.9))},
}
_TYPES = ("granite", "granitemoe", "granitemoeshared", "granitemoehybrid", "granite_swa", "granitemoe_swa")
model_specs, resolve_model_id, identify_model = Catalog(
    family="Granite 3, 4",
    generic={kind: kind.replace("_", "-") for kind in _TYPES},
    models={f"ibm-granite/granite-{title}": facts for title, facts in _MODELS.items()},
    on_modelscope=lambda model_id: (
        model_id.replace("ibm-granite", "AI-ModelScope") if "/granite-3" in model_id else None
    ),
    overflows_float16=True,  # In the 350M, an input of the third MLP passes 72,000.
).hooks

_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_MLP = "shared_mlp.input_linear", "shared_mlp.output_linear"
_MIXTURE_NAMES = ModuleNames(
    router="block_sparse_moe.router",
    experts="block_sparse_moe.experts",
    expert_files="stacks",
    shared_gate_up=_MLP[:1],
    shared_down=_MLP[1],
    aliases=(
        (r"moe\.input_linear\.weight$", "moe.experts.gate_up_proj"),
        (r"moe\.output_linear\.weight$", "moe.experts.down_proj"),
        (r"moe\.router\.layer\.", "moe.router."),
    ),
)


@hookimpl
def stock_tokenizers() -> list[StockTokenizer]:
    return [StockTokenizer(config_types=[kind for kind in _TYPES if not kind.endswith("_swa")])]


@hookimpl
def sample_config(model_type: str) -> dict[str, Any]:
    fourth = {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope", "num_local_experts": 0}
    return fourth if model_type.startswith("granite-4.0") or model_type.endswith("hybrid") else {}


@hookimpl
def describe_decoder(config: Mapping[str, Any]) -> Architecture:
    require(config, partial_rotary_factor=1.0)
    if config["model_type"] == "granite_swa":
        own = {"vocab_size": 100352, "num_key_value_heads": 4, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5}
        config = {**own, "tie_word_embeddings": True, **config}
    if config["model_type"].endswith("_swa"):
        plain = _without_windows({**config, "layer_rope_theta": None}, config["model_type"])
        return _with_windows_and_sinks(plain, {"sliding_window": 128, **config})
    return _without_windows(config, config["model_type"])


def _with_windows_and_sinks(network: Architecture, config: Mapping[str, Any]) -> Architecture:
    """Each block has a rotary base of its own, or 0 for no positions."""
    full, rotary = full_attention(config, usual=lambda index: index % 4 == 0), network.rotaries[0]
    bases = config.get("layer_rope_theta") or [rotary.base] * network.num_layers
    if len(bases) != network.num_layers:
        raise CheckpointError(f"In config.json, layer_rope_theta must have an entry for {network.num_layers} layers.")

    def block(index: int, usual: Block) -> Block:
        positions = replace(rotary, base=float(bases[index])) if bases[index] else None
        window = None if full[index] else size(config, "sliding_window")
        return replace(usual, mixer=replace(network.attentions[index], sinks=True, positions=positions, window=window))

    return network.with_blocks(block)


def _without_windows(config: Mapping[str, Any], kind: str) -> Architecture:
    differences: dict[str, Any] = {}
    if "moe" not in kind:
        return _granite(config)
    require(config, mlp_bias=False)
    config = {**_EXPERTS, "shared_intermediate_size": 1024 if kind == "granitemoehybrid" else 0, **config}
    shared = kind != "granitemoe" and config["shared_intermediate_size"] and size(config, "shared_intermediate_size")
    if kind == "granitemoehybrid":
        kinds = config.get("layers_block_type") or config.get("layer_types") or ["mamba"]
        if any(one not in ("attention", "full_attention") for one in kinds):
            raise CheckpointError("config.json has Mamba blocks in layer_types, which lmkin does not compute itself.")
        differences = {} if config.get("position_embedding_type") == "rope" else {"positions": None}
        if not config["num_local_experts"]:
            names = ModuleNames(gate_up=_MLP[:1], down=_MLP[1])
            return _granite(config, names=names, mlp_size=size(config, "shared_intermediate_size"), **differences)
    experts = Experts(count=size(config, "num_local_experts"), chosen=size(config, "num_experts_per_tok"))
    network = _granite(config, names=_MIXTURE_NAMES, experts=experts, **differences)
    if not shared:
        return network

    mixture = replace(network.mixtures[0], shared_expert=Mlp(mlp_size=shared, activation=network.activation))
    return network.with_blocks(lambda _, block: replace(block, feed_forward=mixture))


def _granite(config: Mapping[str, Any], **differences: Any) -> Architecture:
    embedding, attention, residual, logits = (config.get(key, 1.0) for key in _MULTIPLIERS)
    return llama_style(
        config,
        known=(*_MULTIPLIERS, *_EXPERTS, "mamba_conv_bias", "mamba_proj_bias"),
        windows=(),
        embedding_scale=embedding,
        attention_scale=attention,
        residual_scale=residual,
        logit_scale=1 / logits,
        **differences,
    )
