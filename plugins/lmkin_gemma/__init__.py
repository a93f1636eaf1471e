"""Gemma 2 and 3 on transformers' own classes: four norms a block, and windows by layer."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lmkin import ExportTarget, ModelSource, ModelSpec, hookimpl
from lmkin.architecture import Architecture, ModuleNames, Rotary, llama_style, read_rotary, require, size, wrapped

_GENERIC = {
    "gemma2": ("gemma2", "Gemma 2"),
    "gemma3_text": ("gemma3", "Gemma 3"),
    "gemma3": ("gemma3-vision", "Gemma 3"),
}
# Each name's config type and billions of parameters. Gemma 3 from 4B up also sees images, and is another type.
_MODELS = {
    **{f"gemma-2-2b{ending}": ("gemma2", 2.61) for ending in ("", "-it")},
    **{f"gemma-2-9b{ending}": ("gemma2", 9.24) for ending in ("", "-it")},
    **{f"gemma-2-27b{ending}": ("gemma2", 27.2) for ending in ("", "-it")},
    **{f"gemma-3-270m{ending}": ("gemma3_text", 0.268) for ending in ("", "-it")},
    **{f"gemma-3-1b{ending}": ("gemma3_text", 1.0) for ending in ("-pt", "-it")},
    **{f"gemma-3-4b{ending}": ("gemma3", 4.3) for ending in ("-pt", "-it")},
    **{f"gemma-3-12b{ending}": ("gemma3", 12.2) for ending in ("-pt", "-it")},
    **{f"gemma-3-27b{ending}": ("gemma3", 27.4) for ending in ("-pt", "-it")},
}
_NAMES = ModuleNames(
    attention_post_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_post_norm="post_feedforward_layernorm",
)
_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_KNOWN = (
    *("hidden_activation", "query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"),
    *("sliding_window_size", "sliding_window_pattern", "_sliding_window_pattern", "rope_local_base_freq"),
)


@hookimpl
def model_specs() -> list[ModelSpec]:
    named = [
        ModelSpec(
            name=name,
            description=f"{_GENERIC[kind][1]} {name.split('-')[2].upper()}, {'chat' if name[-2:] == 'it' else 'base'}",
            parameters=billions * 1e9,
            family=_GENERIC[kind][1],
            config_type=kind,
        )
        for name, (kind, billions) in _MODELS.items()
    ]
    return named + [
        ModelSpec(name=name, description=f"Any other {kind} model", family=family, config_type=kind, generic=True)
        for kind, (name, family) in _GENERIC.items()
    ]


@hookimpl
def resolve_model_id(model_type: str, hub: str) -> ModelSource | None:
    owner = "LLM-Research" if hub == "modelscope" and "270m" not in model_type else "google"
    return ModelSource(model_id=f"{owner}/{model_type}") if model_type in _MODELS else None


@hookimpl
def identify_model(config: Mapping[str, Any]) -> str | None:
    return next((name for kind, (name, _) in _GENERIC.items() if kind == config.get("model_type")), None)


@hookimpl
def describe_decoder(config: Mapping[str, Any]) -> Architecture:
    if config["model_type"] == "gemma3":
        return wrapped({"tie_word_embeddings": True, **config}, _text, "vision_tower", "multi_modal_projector")
    return _text(config)


def _text(config: Mapping[str, Any]) -> Architecture:
    require(config, use_bidirectional_attention=False)
    if config.get("model_type") == "gemma2":
        own = {"max_position_embeddings": 8192, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
        config = {**_DEFAULTS, **own, "vocab_size": 256000, **config}
        return _gemma(config, 2, attention_softcap=config["attn_logit_softcapping"] or 0.0)
    own = {"max_position_embeddings": 131072, "rope_theta": 1e6, "sliding_window_pattern": 6}
    config = {**_DEFAULTS, **own, "vocab_size": 262208, **config}
    ropes, head_dim = config.get("rope_parameters") or {}, size(config, "head_dim")
    near = {"rope_theta": config.get("rope_local_base_freq"), "rope_parameters": ropes.get("sliding_attention")}
    far = {**(ropes.get("full_attention") or {}), **(config.get("rope_scaling") or {})}
    network = _gemma({**config, "rope_scaling": far, "rope_parameters": None}, size(config, "sliding_window_pattern"))
    return replace(network, qk_norms=True, window_positions=read_rotary(near, head_dim))


def _gemma(config: Mapping[str, Any], period: int, **differences: Any) -> Architecture:
    """Unless the config lists its layers' types, the last of every `period` blocks sees all tokens."""
    numbers = range(1, size(config, "num_hidden_layers") + 1)
    kinds = config.get("layer_types") or ["sliding_attention" if n % period else "full_attention" for n in numbers]
    return llama_style(
        {**config, "layer_types": kinds, "hidden_act": config["hidden_activation"]},
        known=_KNOWN,
        names=_NAMES,
        offset_norms=True,
        post_norms=True,
        embedding_scale=size(config, "hidden_size") ** 0.5,
        attention_scale=size(config, "query_pre_attn_scalar") ** -0.5,
        logit_softcap=config.get("final_logit_softcapping") or 0.0,
        **differences,
    )


@hookimpl
def export_targets() -> list[ExportTarget]:
    needs, features = ("post_norms", "activation", "embedding_scale"), ("windows", "attention_scale", "own_head_dim")
    return [
        ExportTarget(
            to="gguf",
            name="gemma2",
            needs=(*needs, "attention_softcap", "logit_softcap", "tied_head"),
            features=features,
            settings=partial(_gguf_settings, "gemma2", 46),
            reopen=partial(_reopen, 46),
            refusal=_gguf_refusal,
            general=True,
        ),
        ExportTarget(
            to="gguf",
            name="gemma3",
            needs=(*needs, "qk_norms", "window_positions"),
            features=(*features, "position_divisor", "logit_softcap"),
            settings=partial(_gguf_settings, "gemma3", 62),
            reopen=partial(_reopen, 62),
            refusal=_gguf_refusal,
            general=True,
        ),
    ]


def _period(network: Architecture) -> int:
    """The number, from 1, of the first block that sees all tokens."""
    return next(index + 1 for index, window in enumerate((*network.windows, None)) if window is None)


def _gguf_settings(name: str, layers_of_27b: int, network: Architecture) -> dict[str, Any]:
    """llama.cpp knows the attention's scale by the model's depth. Any other comes from scaling q and k."""
    width = network.hidden_size // network.num_heads if network.num_layers == layers_of_27b else network.head_dim
    amplitude = math.sqrt((network.attention_scale or network.head_dim**-0.5) * math.sqrt(width))
    return {
        f"{name}.attention.sliding_window_pattern": _period(network),
        f"{name}.rope.scaling.attn_factor": None if math.isclose(amplitude, 1) else amplitude,
    }


def _reopen(layers_of_27b: int, config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    is_second, layers = config["model_type"] == "gemma2", config["num_hidden_layers"]
    width = config["hidden_size"] // config["num_attention_heads"] if layers == layers_of_27b else config["head_dim"]
    window = metadata.get("attention.sliding_window", 4096 if is_second else 0)
    period = metadata.get("attention.sliding_window_pattern", 2 if is_second else 6) if window else 1
    config |= {
        "architectures": ["Gemma2ForCausalLM" if is_second else "Gemma3ForCausalLM"],
        "query_pre_attn_scalar": round(width / metadata.get("rope.scaling.attn_factor", 1.0) ** 4),
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": ["sliding_attention" if n % period else "full_attention" for n in range(1, layers + 1)],
        "final_logit_softcapping": metadata.get("final_logit_softcapping", 30.0 if is_second else None),
    }
    if is_second:
        return config | {"attn_logit_softcapping": metadata.get("attn_logit_softcapping", 50.0)}
    return config | {"model_type": "gemma3_text", "rope_local_base_freq": metadata.get("rope.freq_base_swa", 10000.0)}


def _gguf_refusal(network: Architecture) -> str | None:
    period, near = _period(network), network.window_positions
    if network.activation != "gelu_tanh" or not math.isclose(network.embedding_scale**2, network.hidden_size):
        return "llama.cpp's Gemma always has the tanh GELU, and scales embeddings by the root of their size."
    if any(window != (network.windows[0] if n % period else None) for n, window in enumerate(network.windows, 1)):
        return "llama.cpp's Gemma needs its blocks of full attention at even intervals."
    if near and near != Rotary(dims=near.dims, base=near.base):
        return "llama.cpp's Gemma cannot scale the rotary positions of the blocks that have a window."
    return None
