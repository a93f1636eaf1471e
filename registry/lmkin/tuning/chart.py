"""The loss as an SVG picture. A plotting library would take longer to import than many runs' steps."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

Point = tuple[float, float]

_WIDTH, _HEIGHT = 720, 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 696, 44, 352
_MOST_POINTS = 300
_TRAINING, _VALIDATION = "#2a6fb0", "#d1600f"


def loss_chart(rows: Sequence[Mapping[str, Any]]) -> str:
    """Of a long run, each point of the training loss is the mean of several steps."""
    size = math.ceil(len(rows) / _MOST_POINTS) or 1
    groups = (rows[start : start + size] for start in range(0, len(rows), size))
    training = [(fmean(row["step"] for row in group), fmean(row["loss"] for row in group)) for group in groups]
    validation = [(0, row["initial_validation_loss"]) for row in rows[:1] if "initial_validation_loss" in row]
    validation += [(row["step"], row["validation_loss"]) for row in rows if "validation_loss" in row]
    losses = [loss for _, loss in training + validation] or [0.0, 1.0]
    last_step = max(rows[-1]["step"] if rows else 1, 1)
    levels = _ticks(min(losses), max(losses))

    def place(step: float, loss: float) -> Point:
        height = (loss - levels[0]) / (levels[-1] - levels[0])
        return round(_LEFT + (_RIGHT - _LEFT) * step / last_step, 1), round(_BOTTOM - (_BOTTOM - _TOP) * height, 1)

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for level in levels:
        y = place(0, level)[1]
        parts += [f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#e2e2e2"/>', _text(_LEFT - 8, y + 4, f"{level:.6g}", "end")]
    steps = [step for step in _ticks(0, last_step) if step <= last_step and step == int(step)]
    parts += [_text(place(step, 0)[0], _BOTTOM + 20, f"{step:.0f}", "middle") for step in steps]
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 8, "step", "middle"))
    title = "training loss" + (f" (mean of {size} steps)" if size > 1 else "")
    for left, name, colour, points in (
        (_LEFT, title, _TRAINING, training),
        (340, "validation loss", _VALIDATION, validation),
    ):
        placed = [place(*point) for point in points]
        if placed:
            path = " ".join(f"{x},{y}" for x, y in placed)
            parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.6"/>')
            parts += [f'<circle cx="{x}" cy="{y}" r="2.6" fill="{colour}"/>' for x, y in placed if len(placed) <= 40]
            parts.append(_text(left, 24, f"{name}: {points[-1][1]:.4f}", "start", colour))
    frame = (
        f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="13"'
    )
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, anchor: str, colour: str = "#444") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="{colour}">{text}</text>'


def _ticks(low: float, high: float) -> list[float]:
    """Round values from `low` or just below to `high` or just above; at least two."""
    rough = max(high - low, 1e-4) / 6
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / gap)
    return [index * gap for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]
