"""An `Architecture` in the keys that all of llama.cpp's architectures share. A target's `settings` add its own."""

import math
from typing import Any

import numpy as np

from lmkin.architecture import Architecture, Rotary
from lmkin.hookspecs import ExportTarget


def network_keys(architecture: Architecture, target: ExportTarget, context_length: int) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "vocab_size": architecture.vocab_size,
        "context_length": context_length,
        "embedding_length": architecture.hidden_size,
        "feed_forward_length": architecture.mlp_size,
        "block_count": architecture.num_layers,
        "attention.head_count": architecture.num_heads,
        "attention.head_count_kv": architecture.num_kv_heads,
        "attention.key_length": architecture.head_dim,
        "attention.value_length": architecture.head_dim,
        f"attention.layer_norm{'' if architecture.layer_norm else '_rms'}_epsilon": float(architecture.norm_eps),
        "attn_logit_softcapping": float(architecture.attention_softcap) or None,
        "final_logit_softcapping": float(architecture.logit_softcap) or None,
    }
    if isinstance(architecture.positions, Rotary):
        keys |= _rotary_keys(architecture.positions)
    if architecture.window_positions:
        keys["rope.freq_base_swa"] = float(architecture.window_positions.base)
    if target.computes("windows"):
        keys["attention.sliding_window"] = max(filter(None, architecture.windows), default=None)
    if experts := architecture.experts:
        keys |= {"expert_count": experts.count, "expert_used_count": experts.chosen}
        keys["expert_feed_forward_length"] = architecture.mlp_size
    named = {f"{target.name}.{key}": value for key, value in keys.items()} | dict(target.settings(architecture))
    return {key: value for key, value in named.items() if value is not None}


def _rotary_keys(rotary: Rotary) -> dict[str, Any]:
    keys: dict[str, Any] = {"rope.dimension_count": rotary.dims, "rope.freq_base": float(rotary.base)}
    amplitude = float(rotary.amplitude)
    if rotary.position_divisor != 1:
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(rotary.position_divisor)}
    if rotary.yarn:
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": float(rotary.yarn.factor)}
        amplitude /= 1 + 0.1 * math.log(rotary.yarn.factor)  # llama.cpp applies this much by itself.
    if scaling := rotary.yarn or rotary.long_rope:
        keys["rope.scaling.original_context_length"] = scaling.length
    if not math.isclose(amplitude, 1):
        keys["rope.scaling.attn_factor"] = amplitude
    return keys


def rotary_tensors(architecture: Architecture) -> dict[str, np.ndarray]:
    """The scalings that a file holds as a divisor for each pair."""
    rotary = architecture.positions
    if isinstance(rotary, Rotary) and rotary.long_rope:
        long, short = rotary.slowdowns(rotary.long_rope.length + 1), rotary.slowdowns()
        return {"rope_factors_long.weight": long, "rope_factors_short.weight": short}
    return {"rope_freqs.weight": rotary.slowdowns()} if isinstance(rotary, Rotary) and rotary.llama3 else {}
