"""How another tool packed a matrix, and which of our block types can take it over."""

from collections.abc import Sequence
from dataclasses import dataclass

from lmkin.weights.block_formats import FORMATS, BlockFormat

WIDEST = FORMATS["sym_int8"]
"""For values that no type holds. Rounding to it moves them by about half a percent."""


@dataclass(frozen=True)
class Packing:
    name: str
    bits: float
    """For each value, with its share of the scales."""
    holders: tuple[BlockFormat, ...] = ()
    """The types that keep every stored integer, the best first. A scale or minimum may be rounded to float16."""

    @property
    def form(self) -> BlockFormat:
        return self.holders[0] if self.holders else WIDEST


def holders_of(bits: int, zero_points: tuple[int, int] | None) -> tuple[BlockFormat, ...]:
    """For unsigned `bits`-bit integers with a lowest and a highest zero point, or else with a minimum.

    The types without a minimum come first, since `zero point * scale` is seldom a float16.
    """
    even = [form for form in FORMATS.values() if not form.levels]
    reach = max(zero_points[1], 2**bits - zero_points[0]) if zero_points else 256
    return (
        *(form for form in even if not form.has_minimum and reach <= 2 ** (form.bits - 1)),
        *(form for form in even if form.has_minimum and bits <= form.bits),
    )


def shared_packing(parts: Sequence[tuple[Packing | None, int]]) -> Packing | None:
    """That of one matrix made of parts with these packings and numbers of rows."""
    packed = [(packing, rows) for packing, rows in parts if packing]
    if len(packed) < len(parts):
        return None
    return Packing(
        " and ".join(dict.fromkeys(packing.name for packing, _ in packed)),
        sum(packing.bits * rows for packing, rows in packed) / sum(rows for _, rows in packed),
        tuple(form for form in packed[0][0].holders if all(form in packing.holders for packing, _ in packed)),
    )
