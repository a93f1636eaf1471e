"""Gemma 2 and 3 in llama.cpp."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from lmkin import ExportTarget, hookimpl
from lmkin.architecture import Architecture, Rotary


@hookimpl
def export_targets() -> list[ExportTarget]:
    needs, features = ("post_norms", "activation", "embedding_scale"), ("windows", "attention_scale", "own_head_dim")
    return [
        ExportTarget(
            to="gguf",
            name="gemma2",
            needs=(*needs, "attention_softcap", "logit_softcap", "tied_head"),
            features=features,
            window_period=2,
            settings=partial(_settings, "gemma2", 46),
            reopen=partial(_reopen, 46),
            refusal=_refusal,
            general=True,
        ),
        ExportTarget(
            to="gguf",
            name="gemma3",
            needs=(*needs, "qk_norms", "window_positions"),
            features=(*features, "position_divisor", "logit_softcap"),
            window_period=6,
            settings=partial(_settings, "gemma3", 62),
            reopen=partial(_reopen, 62),
            refusal=_refusal,
            general=True,
        ),
    ]


def _settings(name: str, layers_of_27b: int, network: Architecture) -> dict[str, Any]:
    """llama.cpp knows the attention's scale by the model's depth. Any other comes from scaling q and k."""
    width = network.hidden_size // network.num_heads if network.num_layers == layers_of_27b else network.head_dim
    amplitude = math.sqrt((network.attention_scale or network.head_dim**-0.5) * math.sqrt(width))
    return {f"{name}.rope.scaling.attn_factor": None if math.isclose(amplitude, 1) else amplitude}


def _reopen(layers_of_27b: int, config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    is_second, layers = config["model_type"] == "gemma2", config["num_hidden_layers"]
    width = config["hidden_size"] // config["num_attention_heads"] if layers == layers_of_27b else config["head_dim"]
    if "sliding_window" not in config:  # The first files of Gemma 2 leave it to llama.cpp, which takes 4,096.
        slides = is_second and metadata.get("attention.sliding_window_pattern") != 1
        config |= {"sliding_window": 4096, "layer_types": None if slides else ["full_attention"] * layers}
    config |= {
        "architectures": ["Gemma2ForCausalLM" if is_second else "Gemma3ForCausalLM"],
        "query_pre_attn_scalar": round(width / metadata.get("rope.scaling.attn_factor", 1.0) ** 4),
        "final_logit_softcapping": metadata.get("final_logit_softcapping", 30.0 if is_second else None),
    }
    if is_second:
        return config | {"attn_logit_softcapping": metadata.get("attn_logit_softcapping", 50.0)}
    return config | {"model_type": "gemma3_text", "rope_local_base_freq": metadata.get("rope.freq_base_swa", 10000.0)}


def _refusal(network: Architecture) -> str | None:
    near = network.window_positions
    if network.activation != "gelu_tanh" or not math.isclose(network.embedding_scale**2, network.hidden_size):
        return "llama.cpp's Gemma always has the tanh GELU, and scales embeddings by the root of their size."
    if near and near != Rotary(dims=near.dims, base=near.base):
        return "llama.cpp's Gemma cannot scale the rotary positions of the blocks that have a window."
    return None
