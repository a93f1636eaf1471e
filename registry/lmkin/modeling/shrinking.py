"""Configs of the same network as a model's, but small enough to build in a moment."""

import re
from collections.abc import Iterator
from typing import Any

from lmkin.architecture import Architecture
from lmkin.host.resolve import ResolvedModel
from lmkin.modeling.classes import load_config

_LAYERS, _HEADS, _WINDOW = 8, 4, 3
_LIMITS = {
    r"(padded_)?vocab_size": 64,
    r"(\w+_)?intermediate_size|ffn_hidden_size": 32,
    r"num_(local_)?experts": 8,
    r"num_experts_per_tok": 3,
    r"\w*window(_size)?": _WINDOW,
}
_STORAGE_KEYS = ("quantization_config", "lmkin_low_bit")


def shrunken_configs(resolved: ResolvedModel) -> Iterator[dict[str, Any]]:
    """One with few heads, then one of the real width. Keys that transformers does not have keep their values."""
    architecture, loaded = resolved.architecture, load_config(resolved)
    assert architecture is not None
    config = {key: value for key, value in resolved.config.items() if key not in _STORAGE_KEYS}
    for key, value in (loaded.to_dict() | config).items():  # What the file leaves to the class's defaults counts too.
        limit = next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, key)), None)
        if limit and type(value) is int and value > limit:
            config[key] = limit
        elif key.endswith("_token_id"):
            config[key] = None
    config = _shallower(config, architecture)
    heads, hidden = architecture.num_heads, architecture.hidden_size
    if heads > _HEADS and (config.get("num_attention_heads"), config.get("hidden_size")) == (heads, hidden):
        shared = _HEADS if architecture.num_kv_heads == heads else min(architecture.num_kv_heads, 2)
        yield config | {
            "num_attention_heads": _HEADS,
            "num_key_value_heads": shared,
            "hidden_size": hidden // heads * _HEADS,
        }
    yield config


def _shallower(config: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    """The first few blocks, or as many as it takes to hold one of each kind."""
    depth, blocks = architecture.num_layers, architecture.blocks
    kept = max([_LAYERS, *(blocks.index(block) + 1 for block in set(blocks))])
    if depth <= kept or config.get("num_hidden_layers") != depth:
        return config
    by_layer = (key for key, value in config.items() if "layer" in key and isinstance(value, list))
    return config | {key: config[key][:kept] for key in by_layer} | {"num_hidden_layers": kept}
