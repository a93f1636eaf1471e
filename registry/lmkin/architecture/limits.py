"""What any config.json says of a model's size and length, whether or not a plugin describes it."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lmkin.architecture.decoder import MAX_BLOCKS
from lmkin.errors import CheckpointError

_MAX_EXPERTS, _MAX_ALL_EXPERTS, _MAX_SIZE = 2**16, 2**20, 2**31 - 1
_LAYERS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_HEADS = ("num_attention_heads", "num_heads", "n_head", "n_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "multi_query_group_num")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_CHOSEN = ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_CONTEXT = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_WIDTHS = ("vocab_size", "padded_vocab_size", "hidden_size", "n_embd", "d_model", "kv_channels")
# The first pattern that fits a key gives its least and greatest value. Integers there mean that it counts something.
# Many configs write 0 or -1 for a part that the model lacks.
_RANGES: tuple[tuple[str, float, float], ...] = (
    ("|".join(_LAYERS), 1, MAX_BLOCKS),
    ("|".join((*_HEADS, *_KV_HEADS, *_WIDTHS, *_CONTEXT, "original_max_position_embeddings")), 1, _MAX_SIZE),
    ("|".join((*_EXPERTS, *_CHOSEN)), 0, _MAX_EXPERTS),
    (r"(num|n)_\w*(layers|experts)|(en|de)coder_layers", -1, MAX_BLOCKS),
    (r"(\w+_)?intermediate_size|ffn_hidden_size|n_inner|head_dim", 0, _MAX_SIZE),
    (r"(num|n)_\w*heads", -1, _MAX_SIZE),
    ("num_beams|num_beam_groups|num_return_sequences", 1, 1024),
    (r"\w*norm_eps(ilon)?", 0.0, 1.0),
    (r"(attention|hidden)_dropout|\w+_pdrop|partial_rotary_factor|rotary_pct", 0.0, 1.0),
    (r"rope_theta|rotary_emb_base|factor|logits_scaling|query_pre_attn_scalar", 1e-9, 1e30),
)
_SECTIONS = re.compile(r"(text|llm|language)_config|rope_(scaling|parameters)|(full|sliding)_attention")


def check_config(config: Mapping[str, Any], source: object) -> None:
    """Refuse numbers that no network can have. transformers would divide by them, or build layers without end."""
    for key, value in config.items():
        if isinstance(value, dict) and _SECTIONS.fullmatch(key):
            check_config(value, source)
        elif wanted := _fault(key, value):
            raise CheckpointError(f"In {source}, {key} must be {wanted}, not {value!r:.40}.")
    layers, heads, shared, experts, chosen = (
        next((key for key in keys if type(config.get(key)) is int), "")
        for keys in (_LAYERS, _HEADS, _KV_HEADS, _EXPERTS, _CHOSEN)
    )
    if heads and shared and config[heads] % config[shared]:
        raise CheckpointError(
            f"In {source}, {shared} must divide {heads}: {config[heads]} heads cannot share {config[shared]} evenly."
        )
    window = config.get("sliding_window") if config.get("use_sliding_window", "auto_map" not in config) else None
    if isinstance(window, int | float | str) and not (isinstance(window, int) and 0 <= window <= _MAX_SIZE):
        raise CheckpointError(f"In {source}, sliding_window must be a positive integer or null, not {window!r:.40}.")
    count = config[experts] if experts else 0
    if chosen and count > 1 and not 0 < config[chosen] <= count:
        raise CheckpointError(f"In {source}, {chosen} must be from 1 to {experts} ({count}), not {config[chosen]}.")
    if layers and count * config[layers] > _MAX_ALL_EXPERTS:
        raise CheckpointError(f"In {source}, {experts} times {layers} is over the limit of {_MAX_ALL_EXPERTS:,}.")


def _fault(key: str, value: object) -> str | None:
    """What the value would have to be. A list has one for each layer, which is left to the model's class."""
    limits = next((limits for pattern, *limits in _RANGES if re.fullmatch(pattern, key)), None)
    if limits is None or value is None or isinstance(value, list | dict):
        return "a number" if isinstance(value, float) and math.isnan(value) else None
    least, greatest = limits
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and least <= value <= greatest
    if isinstance(least, float):
        return None if is_number else "a positive number" if least else "a number from 0 to 1"
    is_whole = is_number and float(value).is_integer()
    kind = "a positive integer" if least > 0 else "an integer from 0"
    return None if is_whole else f"{kind} up to {greatest:,}"


def stated_context(config: Mapping[str, Any]) -> int | None:
    """The most positions that a model takes, if its config says. YaRN stretches the length that it was trained at."""
    config = config.get("text_config") or config
    stated = next((config[key] for key in _CONTEXT if isinstance(config.get(key), int)), None)
    with suppress(AttributeError, KeyError, TypeError):
        rope = config.get("rope_scaling") or config["rope_parameters"]
        rope = rope.get("full_attention") or rope
        if rope.get("rope_type", rope.get("type")) == "yarn":
            return max(stated or 0, int(rope["factor"] * (rope.get("original_max_position_embeddings") or stated)))
    return stated
