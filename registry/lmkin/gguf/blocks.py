"""What a file can say of blocks that are not all alike: which of them have a window, and little else."""

from dataclasses import replace
from typing import Any

from lmkin.architecture import Alibi, Architecture, Attention, Part, Rotary
from lmkin.gguf.metadata import Metadata
from lmkin.hookspecs import ExportTarget

_UNLIKE = "unlike_blocks"
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


def irregularities(network: Architecture) -> set[str]:
    """The ways in which `own_blocks` go beyond one part of each kind. A target lists them like features."""
    if not network.own_blocks:
        return set()

    def plain(part: Part) -> Part:
        return replace(part, window=None, positions=None) if isinstance(part, Attention) else part

    first, blocks = network.blocks[0], set(network.blocks)
    parts = {plain(part) for block in blocks for _, part, _ in block.parts}
    frames = {replace(block, mixer=first.mixer, feed_forward=first.feed_forward) for block in blocks}
    turns = {(bool(one.window), one.positions) for one in network.attentions.values() if one.positions}
    found = {
        _UNLIKE: len(parts) > len(set(map(type, parts))) or len(frames) > 1 or len(turns) > len(dict(turns)),
        "dense_blocks": 0 < len(network.mixtures) < network.num_layers,
        "window_positions": len(network.rotaries) > 1,
    }
    return {name for name, holds in found.items() if holds}


def far_positions(network: Architecture) -> Rotary | Alibi | None:
    """Those of the blocks that see all tokens, which a file's usual keys and tables are about."""
    found = (one.positions for one in network.attentions.values() if one.positions and not one.window)
    return next(found, network.positions)


def window_keys(network: Architecture, target: ExportTarget) -> dict[str, Any]:
    near = next((one.rotary for one in network.attentions.values() if one.window), network.window_positions)
    windows, keys = _windows(network), {}
    if near and target.computes("window_positions"):
        keys["rope.freq_base_swa"] = float(near.base)
    if target.computes("windows"):
        keys[_WINDOW] = max(windows) or None  # type: ignore[assignment]
    # Older builds of llama.cpp ignore a list where a period would do.
    pattern = list(map(bool, windows)) if target.computes(_UNLIKE) else _period(windows)
    return keys | {_PATTERN: pattern if target.window_period else None}


def window_refusal(network: Architecture, target: ExportTarget) -> str | None:
    if not target.window_period or target.computes(_UNLIKE):
        return None
    windows = _windows(network)
    if windows != [windows[0] if number % _period(windows) else 0 for number in range(1, len(windows) + 1)]:
        return f"llama.cpp's {target.name} needs its blocks of full attention at even intervals."
    return None


def window_config(metadata: Metadata, target: ExportTarget, layers: int) -> dict[str, Any]:
    if not target.window_period or not metadata.get(_WINDOW):
        return {}
    pattern = metadata.get(_PATTERN, target.window_period)
    if isinstance(pattern, int):
        slides = [not pattern or number % pattern for number in range(1, layers + 1)]
    else:
        slides = metadata.numbers(_PATTERN, layers, 0)
    kinds = ["sliding_attention" if one else "full_attention" for one in slides]
    return {"sliding_window": metadata.size(_WINDOW), "layer_types": kinds}


def _windows(network: Architecture) -> list[int]:
    return [getattr(block.mixer, "window", None) or 0 for block in network.blocks]


def _period(windows: list[int]) -> int:
    """The number, from 1, of the first block that sees all tokens."""
    return [*windows, 0].index(0) + 1
