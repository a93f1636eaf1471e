"""Mistral, Ministral and Mixtral on transformers' own classes: a Llama with a sliding window, or with experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmkin import ModelSource, ModelSpec, StockTokenizer, hookimpl
from lmkin.architecture import (
    Architecture,
    Experts,
    ModuleNames,
    QueryGrowth,
    llama_style,
    read_rotary,
    require,
    size,
    unwrapped,
    without_rotary_keys,
    wrapped,
)
from lmkin_mistral.gguf import export_targets as export_targets
from lmkin_mistral.gguf import gguf_splitters as gguf_splitters

# Each name's owner on ModelScope, its title on both hubs, and its billions of parameters.
_MODELS = {
    "mistral-7b-v0.1": ("AI-ModelScope", "Mistral-7B-v0.1", 7.24),
    "mistral-7b-instruct-v0.1": ("AI-ModelScope", "Mistral-7B-Instruct-v0.1", 7.24),
    "mistral-7b-instruct-v0.2": ("AI-ModelScope", "Mistral-7B-Instruct-v0.2", 7.24),
    "mistral-7b-instruct-v0.3": ("LLM-Research", "Mistral-7B-Instruct-v0.3", 7.25),
    "mistral-nemo": ("AI-ModelScope", "Mistral-Nemo-Base-2407", 12.2),
    "mistral-nemo-instruct": ("AI-ModelScope", "Mistral-Nemo-Instruct-2407", 12.2),
    "mistral-small-24b": ("mistralai", "Mistral-Small-24B-Base-2501", 23.6),
    "mistral-small-24b-instruct": ("mistralai", "Mistral-Small-24B-Instruct-2501", 23.6),
    "mixtral-8x7b": ("AI-ModelScope", "Mixtral-8x7B-v0.1", 46.7),
    "mixtral-8x7b-instruct": ("AI-ModelScope", "Mixtral-8x7B-Instruct-v0.1", 46.7),
}
# These are wrappers, which also see images.
_THIRD = {
    "Mistral-Small-3.1-24B-Base-2503": 24.0,
    "Mistral-Small-3.1-24B-Instruct-2503": 24.0,
    "Mistral-Small-3.2-24B-Instruct-2506": 24.0,
    **{
        f"Ministral-3-{scale}-{kind}-2512": billions
        for scale, billions in (("3B", 3.85), ("8B", 8.92), ("14B", 13.9))
        for kind in ("Base", "Instruct", "Reasoning")
    },
}
_MODELS |= {title.lower().rpartition("-")[0]: ("mistralai", title, billions) for title, billions in _THIRD.items()}
_FAMILIES = {"mistral": "Mistral", "mixtral": "Mixtral", "ministral": "Mistral"}
_FAMILIES |= dict.fromkeys(("mistral3", "ministral3"), "Mistral 3")
_YARN = {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_MIXTRAL_NAMES = ModuleNames(
    router="block_sparse_moe.gate", experts="block_sparse_moe.experts", expert_gate_up=("w1", "w3"), expert_down="w2"
)


@hookimpl
def model_specs() -> list[ModelSpec]:
    named = [
        ModelSpec(name=name, description=title, parameters=billions * 1e9, family=_FAMILIES[kind], config_type=kind)
        for name, (_, title, billions) in _MODELS.items()
        for kind in ["mistral3" if title in _THIRD else name.split("-")[0]]
    ]
    return named + [
        ModelSpec(name=kind, description=f"Any other {kind} model", family=family, config_type=kind, generic=True)
        for kind, family in _FAMILIES.items()
    ]


@hookimpl
def resolve_model_id(model_type: str, hub: str) -> ModelSource | None:
    if model_type not in _MODELS:
        return None
    mirror, title, _ = _MODELS[model_type]
    return ModelSource(model_id=f"{mirror if hub == 'modelscope' else 'mistralai'}/{title}")


@hookimpl
def identify_model(config: Mapping[str, Any]) -> str | None:
    return config["model_type"] if str(config.get("model_type")) in _FAMILIES else None


@hookimpl
def stock_tokenizers() -> list[StockTokenizer]:
    return [StockTokenizer(config_types=_FAMILIES)]


@hookimpl
def sample_config(model_type: str) -> dict[str, Any]:
    return {"model_type": "ministral3"} if model_type.startswith("ministral-3") else {}


@hookimpl
def describe_decoder(config: Mapping[str, Any]) -> Architecture:
    if config["model_type"] == "mistral3":
        return wrapped(config, _text, "vision_tower", "multi_modal_projector")
    return unwrapped(_text(config)) if config["model_type"] == "ministral3" else _text(config)


def _text(config: Mapping[str, Any]) -> Architecture:
    kind = config.get("model_type", "mistral")
    require(config, partial_rotary_factor=1.0)
    if config.get("sliding_window", kind in ("mistral", "ministral")):
        require(config, use_sliding_window=True, max_window_layers=0)
    if kind == "ministral":
        return llama_style({**_DEFAULTS, "sliding_window": 4096, **config})
    require(config, layer_types=None)  # These classes have their window in every block or in none.
    if kind == "mistral":
        return llama_style({**_DEFAULTS, "sliding_window": 4096, **config})
    if kind == "ministral3":
        return _ministral3(config)
    require(config, model_type="mixtral")
    experts = {"num_local_experts": 8, "num_experts_per_tok": 2}
    config = {**_DEFAULTS, **experts, "rope_theta": 1e6, "rms_norm_eps": 1e-5, **config}
    return llama_style(
        config,
        known=experts,
        names=_MIXTRAL_NAMES,
        experts=Experts(count=size(config, "num_local_experts"), chosen=size(config, "num_experts_per_tok")),
    )


def _ministral3(config: Mapping[str, Any]) -> Architecture:
    require(config, attention_bias=False, mlp_bias=False)
    own = {"vocab_size": 131072, "head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5}
    config = {**_DEFAULTS, **own, **config, "rope_parameters": config.get("rope_parameters") or _YARN}
    config, rope = without_rotary_keys(config, "llama_4_scaling_beta", "max_position_embeddings")
    rotary = read_rotary(
        config, config["head_dim"] or size(config, "hidden_size") // size(config, "num_attention_heads")
    )
    if beta := rope.get("llama_4_scaling_beta"):
        growth = QueryGrowth(beta=float(beta), length=size(rope, "original_max_position_embeddings"))
        rotary = replace(rotary, query_growth=growth)
    return llama_style(config, positions=rotary)
