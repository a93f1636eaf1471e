"""Writing the types whose 256 values have a float16 unit, and for each 16 or 32 of them a small multiple of it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lmkin.weights.blocks import codebook_of

Field = np.ndarray
"""Uint8 `[blocks, bytes or values]`."""


class SuperBlock(NamedTuple):
    group: int
    """How many values share a scale."""
    multiples: tuple[int, int]
    """The lowest and the highest that a scale can be of its unit."""
    join: Callable[[Field, Field, Field, Field], list[Field]]
    """The fields in order, from the units, and the scales, minimums and integers, which all count from their lowest."""


def _packed(values: Field, bits: int, run: int, shift: int = 0) -> Field:
    """`bits` bits of each value, from bit `shift` up. Runs of `run` values fill the same bytes from below, in turn."""
    runs = (values >> shift & 2**bits - 1).reshape(len(values), -1, 8 // bits, run)
    packed = runs[:, :, 0].copy()
    for place in range(1, 8 // bits):
        packed |= runs[:, :, place] << bits * place
    return packed.reshape(len(values), -1)


def _sixes(scales: Field, minimums: Field) -> Field:
    """The last four of each keep their top two bits in the bytes of the first four."""
    fronts = (one[:, :4] | one[:, 4:] >> 4 << 6 for one in (scales, minimums))
    return np.hstack([*fronts, scales[:, 4:] & 15 | minimums[:, 4:] << 4])


def _q2_k(units: Field, scales: Field, minimums: Field, integers: Field) -> list[Field]:
    return [scales | minimums << 4, _packed(integers, 2, 32), units]


def _q3_k(units: Field, scales: Field, _: Field, integers: Field) -> list[Field]:
    values = _packed(integers, 1, 32, 2), _packed(integers, 2, 32)
    return [*values, _packed(scales, 4, 8), _packed(scales, 2, 4, 4), units]


def _q4_k(units: Field, scales: Field, minimums: Field, integers: Field) -> list[Field]:
    return [units, _sixes(scales, minimums), _packed(integers, 4, 32)]


def _q5_k(units: Field, scales: Field, minimums: Field, integers: Field) -> list[Field]:
    return [units, _sixes(scales, minimums), _packed(integers, 1, 32, 4), _packed(integers, 4, 32)]


def _q6_k(units: Field, scales: Field, _: Field, integers: Field) -> list[Field]:
    return [_packed(integers, 4, 64), _packed(integers, 2, 32, 4), scales ^ 128, units]


def _iq4_xs(units: Field, scales: Field, _: Field, integers: Field) -> list[Field]:
    return [units, _packed(scales, 2, 1, 4), _packed(scales, 4, 1), _packed(integers, 4, 16)]


def _entries(ggml_name: str, integers: Field) -> np.ndarray:
    """The number in its codebook of each four magnitudes."""
    entries, numbers = codebook_of(ggml_name), np.zeros((8,) * 4, np.uint16)
    numbers[tuple(entries.T)] = np.arange(len(entries))
    ranks = (abs(integers.view(np.int8)) >> 1).reshape(len(integers), -1, 4)
    return numbers[tuple(np.moveaxis(ranks, 2, 0))]


def _iq3_s(units: Field, scales: Field, _: Field, integers: Field) -> list[Field]:
    entries = _entries("IQ3_S", integers)
    ninths, signs = _packed((entries >> 8).astype(np.uint8), 1, 1), _packed(integers, 1, 1, 7)
    return [units, entries.astype(np.uint8), ninths, signs, _packed(scales, 4, 1)]


def _iq3_xxs(units: Field, scales: Field, _: Field, integers: Field) -> list[Field]:
    sevens = (_packed(integers, 1, 1, 7) & 127).reshape(len(units), -1, 4)
    words = (sevens << np.arange(0, 28, 7, dtype=np.uint32)).sum(2, np.uint32) | scales.astype(np.uint32) << 28
    return [units, _entries("IQ3_XXS", integers).astype(np.uint8), words.view(np.uint8)]


SUPER_BLOCKS = {
    "q2_k": SuperBlock(16, (0, 15), _q2_k),
    "q3_k": SuperBlock(16, (-32, 31), _q3_k),
    "q4_k": SuperBlock(32, (0, 63), _q4_k),
    "q5_k": SuperBlock(32, (0, 63), _q5_k),
    "q6_k": SuperBlock(16, (-128, 127), _q6_k),
    "iq4_xs": SuperBlock(32, (-32, 31), _iq4_xs),
    # These have only odd multiples, and their integers keep their signs.
    "iq3_s": SuperBlock(32, (1, 31), _iq3_s),
    "iq3_xxs": SuperBlock(32, (1, 31), _iq3_xxs),
}
