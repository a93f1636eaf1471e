"""Rotary positions as a file's keys and tables, and back as the keys of a config.json."""

import math
from collections.abc import Mapping
from typing import Any

from lmkin.architecture import Llama3Scaling, Rotary
from lmkin.errors import CheckpointError
from lmkin.gguf.header import StoredTensor
from lmkin.gguf.metadata import Metadata

TABLES = _SLOWDOWNS, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
"""Tensors with a divisor for each pair of dimensions. They belong in the config."""
AMPLITUDE = "rope.scaling.attn_factor"
_DIMS, _BASE = "rope.dimension_count", "rope.freq_base"
_KIND, _FACTOR, _TRAINED_LENGTH = "rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length"
_ROUNDS_RAMP, _STATED_AMPLITUDE = "rope.scaling.yarn_truncate", "rope.scaling.yarn_attn_factor"
_BETA_SLOW, _BETA_FAST = 1.0, 32.0
_STILL = 1e30
"""The divisor of a pair that does not turn."""


def _yarn_amplitude(factor: float) -> float:
    """What llama.cpp applies by itself."""
    return 1 + 0.1 * math.log(max(factor, 1))


def rotary_refusal(positions: object) -> str | None:
    yarn = positions.yarn if isinstance(positions, Rotary) else None
    if yarn and (yarn.low, yarn.high) != (_BETA_SLOW, _BETA_FAST):
        return "a GGUF file cannot hold YaRN's beta_slow and beta_fast, and this model's are not 1 and 32."
    return None


def rotary_keys(rotary: Rotary) -> dict[str, Any]:
    keys: dict[str, Any] = {_DIMS: rotary.dims, _BASE: float(rotary.base)}
    amplitude = float(rotary.amplitude)
    if rotary.position_divisor != 1:
        keys |= {_KIND: "linear", _FACTOR: float(rotary.position_divisor)}
    if rotary.yarn:
        keys |= {_KIND: "yarn", _FACTOR: float(rotary.yarn.factor)}
        keys[_ROUNDS_RAMP] = not rotary.smooth_yarn
        amplitude /= _yarn_amplitude(rotary.yarn.factor)
    if scaling := rotary.yarn or rotary.long_rope or rotary.query_growth:
        keys[_TRAINED_LENGTH] = scaling.length
    if not math.isclose(amplitude, 1):
        keys[AMPLITUDE] = amplitude
    return keys


def rotary_tables(positions: object) -> dict[str, Any]:
    """Float32 arrays, by name."""
    if isinstance(positions, Rotary) and positions.turning_pairs is not None:
        (slowdowns := positions.slowdowns())[positions.turning_pairs :] = _STILL
        return {_SLOWDOWNS: slowdowns}
    if isinstance(positions, Rotary) and positions.long_rope:
        return {_LONG: positions.slowdowns(positions.long_rope.length + 1), _SHORT: positions.slowdowns()}
    return {_SLOWDOWNS: positions.slowdowns()} if isinstance(positions, Rotary) and positions.llama3 else {}


def rotary_config(
    metadata: Metadata, tensors: Mapping[str, StoredTensor], head_dim: int, longest: int
) -> dict[str, Any]:
    dims, base = metadata.size(_DIMS, head_dim), metadata.number(_BASE, 10000.0)
    if dims > head_dim or base <= 1:
        raise CheckpointError(f"{metadata.file} turns {dims} of a head's {head_dim} dimensions with the base {base}.")
    config: dict[str, Any] = {"rope_theta": base}
    if dims != head_dim:
        config["partial_rotary_factor"] = dims / head_dim
    tables = [_table(tensors[name], name, dims) if name in tensors else None for name in TABLES]
    kind = metadata.text(_KIND, "linear")
    factor = metadata.number(_FACTOR, metadata.number("rope.scale_linear", 1.0)) or 1.0
    amplitude = metadata.number(AMPLITUDE, 1.0) if any(tables) or kind == "yarn" else 1.0
    length = metadata.size(_TRAINED_LENGTH, longest)
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise CheckpointError(f"{metadata.file} has the rotary scaling {kind!r:.40}, which lmkin does not know.")
    is_stretched = factor != 1 and kind in ("linear", "yarn")
    if is_stretched and any(tables):
        raise CheckpointError(f"{metadata.file} combines two kinds of rotary scaling, which no config.json can say.")

    if tables[0] and set(tables[0]) == {1} and amplitude == 1:
        return config
    slowdowns, short, long = tables
    scaling: dict[str, Any]
    if (
        slowdowns
        and (amplitude, dims) == (1, head_dim)
        and all(one > _STILL / 2 for one in slowdowns[slowdowns.count(1) :])
    ):
        scaling = {"rope_type": "proportional", "partial_rotary_factor": slowdowns.count(1) * 2 / head_dim}
    elif slowdowns and amplitude == 1 and (llama3 := _as_llama3(slowdowns, Rotary(dims=dims, base=base))):
        scaling = {"rope_type": "llama3", "factor": llama3.factor, "original_max_position_embeddings": llama3.length}
        scaling |= {"low_freq_factor": llama3.low, "high_freq_factor": llama3.high}
    elif any(tables):
        scaling = {"rope_type": "longrope", "short_factor": slowdowns or short, "long_factor": slowdowns or long}
        scaling |= {"factor": max(longest / length, 1.0), "attention_factor": amplitude}
        scaling["original_max_position_embeddings"] = length
    elif kind == "yarn":
        scaling = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": length}
        scaling["beta_fast"] = metadata.number("rope.scaling.yarn_beta_fast", _BETA_FAST)
        scaling["beta_slow"] = metadata.number("rope.scaling.yarn_beta_slow", _BETA_SLOW)
        if _ROUNDS_RAMP in metadata:
            scaling["truncate"] = bool(metadata[_ROUNDS_RAMP])
        # One below 1 was a config's attn_factor, which neither transformers nor llama.cpp applies.
        stated = metadata.number(_STATED_AMPLITUDE, 0.0)
        if amplitude != 1 or stated >= 1:
            scaling["attention_factor"] = amplitude * (stated if stated >= 1 else _yarn_amplitude(factor))
    elif is_stretched:
        scaling = {"rope_type": "linear", "factor": factor}
    else:
        return config
    return config | {"rope_scaling": scaling}


def _table(info: StoredTensor, name: str, dims: int) -> list[float]:
    import numpy as np

    fits = (info.shape, info.dtype) == ((dims // 2,), "float32")
    values: list[float] = np.fromfile(info.file, "<f4", dims // 2, offset=info.offset).tolist() if fits else []
    if not values or not all(0 < value < math.inf for value in values):
        raise CheckpointError(f"{name} in {info.file} is not {dims // 2} positive numbers in float32.")
    return values


def _as_llama3(slowdowns: list[float], plain: Rotary) -> Llama3Scaling | None:
    """The file has only the table. Long-rope can hold any table, but fewer tools follow it."""
    for length in (8192, *(2**power for power in range(3, 20))):
        scaling = Llama3Scaling(factor=round(max(slowdowns), 4), length=length)
        found = Rotary(dims=plain.dims, base=plain.base, llama3=scaling).slowdowns() if scaling.factor > 1 else ()
        if len(found) and all(math.isclose(*pair, rel_tol=1e-5) for pair in zip(found, slowdowns, strict=True)):
            return scaling
    return None
