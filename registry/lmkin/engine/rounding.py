"""Rounding floats to a block type by a search over each group's scale, with or without error feedback.

With feedback, errors `e` in a row cost the sum over its columns j of `cost[j] * (e[j] + shares[j, :j] @ e[:j]) ** 2`,
whose terms can be made small one after another, as in GPTQ (Frantar et al., 2022). A group's scale is chosen when the
group is reached: it is rounded with every trial, feedback included, and each row keeps the one that cost it least.
"""

import functools
from typing import NamedTuple

import numpy as np

from lmkin.engine import native
from lmkin.weights.block_formats import BLOCK, BlockFormat
from lmkin.weights.blocks import codebook_of, join_fields
from lmkin.weights.super_blocks import SUPER_BLOCKS

_SMALLEST_FLOAT16 = 2.0**-24
# How much of its widest group's range a super-block's largest scale covers. Coarse levels do better to cut some off.
_REACH, _REACH_IN_TWO_BITS = 1.08, 0.92
CODEBOOK_TYPES = ("iq3_xxs", "iq3_s")


class Feedback(NamedTuple):
    shares: np.ndarray
    cost: np.ndarray
    places: np.ndarray
    """Uint8: where each column belongs in its run of eight. The runs themselves are whole."""
    owed: np.ndarray
    """`[rows, columns]`: what the errors of earlier panels add to each term. Rounding puts the new errors here."""


class Rounded(NamedTuple):
    """A weight is `scale * level + minimum`."""

    levels: np.ndarray
    """Int8 `[rows, columns]`."""
    groups: np.ndarray
    """`[rows, groups, 3]`: the scale, the minimum, and what the errors cost."""


class Grid:
    """The values that a type's blocks can take, and the scales that are worth trying for them."""

    _codebook: tuple[np.ndarray | None, bool] = None, False

    def __init__(self, form: BlockFormat) -> None:
        self.form, self._super = form, SUPER_BLOCKS.get(form.name)
        self.group, self._multiples = self._super[:2] if self._super else (BLOCK, (0, 0))
        lowest = 0 if form.has_minimum else -127 if form.bits == 8 else -(2 ** (form.bits - 1))
        self._levels = np.array(form.levels or range(lowest, 2 ** (form.bits - (not form.has_minimum))), np.float32)
        self._ends = float(self._levels[0]), float(self._levels[-1])
        self._trials = self._trial_table().astype(np.float32)

    def _trial_table(self) -> np.ndarray:
        """With a minimum, the shares of the range that are cut off at each end. Else the scale for a peak of 1."""
        bits = self.form.bits
        step = 2.0**-bits
        if self.form.has_minimum:
            cuts = np.linspace(-0.3, 0.9, 4) * step
            return np.stack(np.meshgrid(cuts, cuts), axis=-1).reshape(-1, 2)
        # The largest weight goes near one end or the other; more often the lower, which reaches further.
        most, fewer = (3, 1) if bits == 8 else (12, 4)
        below = (1 + np.linspace(-2, 4, most) * step) / self._ends[0]
        above = (1 + np.linspace(-2, 2, fewer) * step) / self._ends[1]
        return np.pad(np.concatenate([below, above])[:, None], ((0, 0), (0, 1)))

    def units(self, weights: np.ndarray) -> np.ndarray | None:
        """`[rows, groups, 2]`: what each scale and each minimum must be a multiple of. None where they are float16."""
        if not self._super:
            return None
        groups = weights.reshape(len(weights), -1, self.form.block_size // self.group, self.group)
        low, high = (_folded(pick, groups) for pick in (np.minimum, np.maximum))
        if self.form.has_minimum:
            low = np.minimum(low, 0)
            largest = np.stack([(high - low).max(2) / self._ends[1], low.min(2)], axis=-1)
        else:
            largest = np.stack([np.maximum(high, -low).max(2) / -self._ends[0]] * 2, axis=-1)
        units = largest * np.float32((_REACH if self.form.bits > 2 else _REACH_IN_TWO_BITS) / self._multiples[1])
        units = np.copysign(np.maximum(abs(units), _SMALLEST_FLOAT16), np.array([1, -1], np.float32))
        # Upwards, since the smallest float16 values are so far apart that the largest weights would be cut off.
        units += np.copysign(np.float32(_SMALLEST_FLOAT16 * 0.49), units)
        with np.errstate(over="ignore"):  # Whoever uses the blocks checks their scales.
            return units.astype(np.float16).astype(np.float32).repeat(groups.shape[2], axis=1)

    def round(
        self, wanted: np.ndarray, units: np.ndarray | None, feedback: Feedback | None = None, threads: int = 1
    ) -> Rounded:
        """A panel of up to 256 columns. All arrays are contiguous float32."""
        rows, columns = wanted.shape
        rounded = Rounded(np.empty((rows, columns), np.int8), np.empty((rows, columns // self.group, 3), np.float32))
        if native.instruction_set() == native.REFERENCE:
            with np.errstate(all="ignore"):
                self._round_slowly(wanted, units, feedback, rounded)
            return rounded
        kind = self.group, self.form.has_minimum, bool(self.form.levels), self._ends, self._multiples
        arrays = wanted, units, *(feedback or (None,) * 4), *rounded
        grid = *kind, len(self._trials), self._trials, *self._codebook
        native.kernels.round_panel(native.instruction_set(), threads, grid, rows, columns, *arrays)
        return rounded

    def blocks(self, rounded: Rounded, units: np.ndarray | None) -> np.ndarray:
        """GGML's bytes, `[rows, bytes]`. A group that could not be rounded leaves a scale that is not finite."""
        form, fields = self.form, rounded.groups[..., : 1 + self.form.has_minimum]
        integers = self._stored_levels(rounded.levels.view(np.uint8).reshape(-1, form.block_size))
        if self._super is None or units is None:
            return join_fields(fields.reshape(len(integers), -1), integers, form).reshape(len(fields), -1)
        shape = len(integers), -1, fields.shape[2]
        fields, units = fields.reshape(shape), units[..., : shape[2]].reshape(shape)
        with np.errstate(invalid="ignore"):
            multiples = self._stored_multiples(np.rint(fields / units)).astype(np.uint8)
        header = np.where(np.isfinite(fields).all(1), abs(units[:, 0]), np.nan).astype(np.float16).view(np.uint8)
        return np.hstack(self._super.join(header, multiples[..., 0], multiples[..., -1], integers)).reshape(
            len(rounded.levels), -1
        )

    def _stored_levels(self, levels: np.ndarray) -> np.ndarray:
        if self.form.levels:
            return np.searchsorted(self._levels, np.arange(256, dtype=np.uint8).view(np.int8)).astype("B")[levels]
        return levels + np.uint8(-self._ends[0]) if self.form.bits < 8 else levels

    def _stored_multiples(self, multiples: np.ndarray) -> np.ndarray:
        return multiples - self._multiples[0]

    def _round_slowly(
        self, wanted: np.ndarray, units: np.ndarray | None, feedback: Feedback | None, out: Rounded
    ) -> None:
        """As csrc/feedback.h, apart from the order of sums."""
        for number, start in enumerate(range(0, wanted.shape[1], self.group)):
            group = slice(start, start + self.group)
            values = wanted[:, group]
            if feedback:
                shares, cost = np.tril(feedback.shares[group, group], -1), feedback.cost[group]
                owed = feedback.owed[:, group] + feedback.owed[:, :start] @ feedback.shares[group, :start].T
            else:
                shares, owed = np.zeros((self.group, self.group), np.float32), 0 * values
                cost = 4 + values**2 * _inverse((values**2).mean(1, keepdims=True))
            own = (None, None) if units is None else (units[:, number, :1], units[:, number, 1:])
            levels, scale, minimum, loss = self._best_trial(values, owed, shares, cost, *own)
            out.levels[:, group], out.groups[:, number] = levels, np.hstack([scale + 0 * loss, minimum, loss])
            if feedback:
                feedback.owed[:, group] = values - minimum - scale * levels

    def _best_trial(
        self,
        values: np.ndarray,
        owed: np.ndarray,
        shares: np.ndarray,
        cost: np.ndarray,
        scale_unit: np.ndarray | None,
        minimum_unit: np.ndarray | None,
    ) -> list[np.ndarray]:
        """Each row's levels, scale, minimum and loss. Arrays are `[trials, rows, columns or 1]` on the way."""

        def storable(wish: np.ndarray, unit: np.ndarray | None) -> np.ndarray:
            if unit is None:
                return wish.astype(np.float16).astype(np.float32)
            return np.rint((wish / unit).clip(*self._multiples)) * unit

        def dot(one: np.ndarray, other: np.ndarray) -> np.ndarray:
            return (one * other * cost).sum(-1, keepdims=True)

        mixing = shares + np.eye(self.group, dtype=np.float32)
        aim, ones, ideal = values @ mixing.T + owed, mixing.sum(1), values + owed @ np.linalg.inv(mixing).T
        low, high = ideal.min(1, keepdims=True), ideal.max(1, keepdims=True)
        first, second = self._trials.T[..., None, None]
        scale = np.where(-low > high, low, high) * first
        minimum = np.zeros_like(scale)
        if self.form.has_minimum:
            minimum = storable(low + (high - low) * first, minimum_unit)
            scale = (high - (high - low) * second - minimum) / self._ends[1]
        scale = storable(scale, scale_unit)
        levels, middles = (aim - minimum * ones) * _inverse(scale), (self._levels[1:] + self._levels[:-1]) / 2
        for column in range(self.group):
            steps = levels[..., column] - levels[..., :column] @ shares[column, :column]
            levels[..., column] = self._levels[np.searchsorted(middles, steps)]
        held, per_one = levels @ mixing.T, self.form.has_minimum / dot(ones, ones)
        missed, centred = aim - minimum * ones - scale * held, held - ones * dot(held, ones) * per_one
        grown = (dot(missed, centred) * _inverse(dot(centred, centred))).clip(-abs(scale) / 2, abs(scale) / 2)
        new_scale = storable(scale + grown, scale_unit)
        new_minimum = storable(minimum + dot(missed - (new_scale - scale) * held, ones) * per_one, minimum_unit)
        new_missed = aim - new_minimum * ones - new_scale * held
        refits = dot(new_missed, new_missed) < dot(missed, missed)
        scale, minimum = np.where(refits, new_scale, scale), np.where(refits, new_minimum, minimum)
        loss = np.minimum(dot(new_missed, new_missed), dot(missed, missed))
        best = loss.argmin(0)[None]
        return [np.take_along_axis(one, best, 0)[0] for one in (levels, scale, minimum, loss)]


class CodebookGrid(Grid):
    """For the IQ3 types, which only the compiled kernels can round. csrc/codebook.h has the search."""

    def __init__(self, form: BlockFormat) -> None:
        super().__init__(form)
        is_small, is_entry = form.name == "iq3_xxs", np.zeros((8,) * 4, bool)
        is_entry[tuple(codebook_of(form.ggml_name).T)] = True
        self._codebook = np.packbits(is_entry, bitorder="little").view(np.uint64), is_small
        self._ends = (-15.5, 15.5) if is_small else (-15, 15)

    def _trial_table(self) -> np.ndarray:
        return np.pad(np.geomspace(0.054, 0.075, 5)[:, None], ((0, 0), (0, 1)))

    def _stored_levels(self, levels: np.ndarray) -> np.ndarray:
        return levels

    def _stored_multiples(self, multiples: np.ndarray) -> np.ndarray:
        return multiples // 2


@functools.cache
def grid_of(form: BlockFormat) -> Grid:
    return CodebookGrid(form) if form.name in CODEBOOK_TYPES else Grid(form)


def super_blocks(values: np.ndarray, form: BlockFormat, threads: int = 1) -> np.ndarray:
    """Float32 `[rows, a multiple of 256]` to blocks, by the weights alone."""
    grid, wanted = grid_of(form), np.ascontiguousarray(values).reshape(-1, form.block_size)
    with np.errstate(invalid="ignore"):
        units = grid.units(wanted)
    return grid.blocks(grid.round(wanted, units, None, threads), units).reshape(len(values), -1)


def _folded(pick: np.ufunc, groups: np.ndarray) -> np.ndarray:
    """`pick.reduce` along the last axis, which NumPy does several times slower for so short a one."""
    values = groups.reshape(-1)
    while len(values) * groups.shape[-1] > groups.size:
        values = pick(values[::2], values[1::2])
    return values.reshape(groups.shape[:-1])


def _inverse(values: np.ndarray) -> np.ndarray:
    return np.where(values * values > 0, 1 / values, 0)
