"""Integers with a scale and a zero point for each group of inputs, which GPTQ, AWQ and compressed-tensors all store."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lmkin.checkpoints.config_edits import unquantized
from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.checkpoints.layout import GPTQ_SETTINGS, entry_file
from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import CheckpointError
from lmkin.host.resolve import ResolvedModel
from lmkin.weights.block_formats import BLOCK, BlockFormat
from lmkin.weights.blocks import column_order, join_fields, whole_blocks
from lmkin.weights.encoding import Source, Weights
from lmkin.weights.packing import Packing, holders_of
from lmkin.weights.tensor import LazyTensor, Rows, bounds, packed, widened

Settings = Mapping[str, Any]
RowReader = Callable[[slice], np.ndarray]
_SETTINGS_FILES = {GPTQ_SETTINGS: "gptq", "quant_config.json": "awq"}


def stored_settings(resolved: ResolvedModel) -> Settings:
    """config.json's `quantization_config`, over the file that older uploads have in its place."""
    own = resolved.config.get("quantization_config")
    own = own if isinstance(own, dict) else {}
    for name, method in _SETTINGS_FILES.items():
        # Other tools' merges leave such a file beside float weights.
        if (side := read_optional_json(resolved.folder / name)) and (own or _has_qweight(resolved)):
            settings = {"quant_method": side.get("method", method), **side}
            return settings | own if own.get("quant_method", method) == settings["quant_method"] else own
    return own


def _has_qweight(resolved: ResolvedModel) -> bool:
    names = Checkpoint(resolved.folder).tensors if entry_file(resolved.folder) else ()
    return any(name.endswith(".qweight") for name in names)


def unpack_fields(words: np.ndarray, bits: int) -> np.ndarray:
    """Each row of 32-bit words, read as one little-endian stream of `bits`-bit fields, as uint8."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return stream
    if bits == 4:
        pairs = stream.astype(np.uint16)
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)
    # Eight fields fill `bits` bytes.
    runs = np.pad(stream, ((0, 0), (0, -stream.shape[1] % bits))).reshape(len(stream), -1, bits)
    eights = np.pad(runs, ((0, 0), (0, 0), (0, 8 - bits))).view(np.uint64)
    fields = eights & np.uint64(2**bits - 1)
    for place in range(1, 8):
        fields |= (eights << np.uint64(place * (8 - bits))) & np.uint64((2**bits - 1) << 8 * place)
    return fields.view(np.uint8).reshape(len(stream), -1)[:, : stream.shape[1] * 8 // bits]


def word_count(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)


def integer_blocks(
    integers: np.ndarray, scales: np.ndarray, zero_points: np.ndarray | int, form: BlockFormat
) -> np.ndarray:
    """Blocks for `scales * (integers - zero_points)`: uint8 `[n, 32]`, float32 `[n, 1]`, and one or `[n, 1]` uint8."""
    if form.has_minimum:
        return join_fields(np.hstack([scales, -scales * zero_points]), integers, form)
    shift = np.uint8(form.zero_point) - np.asarray(zero_points, np.uint8).reshape(-1, 1)  # It wraps, as int8 does.
    return join_fields(scales, integers + shift if shift.any() else integers, form)


class Parts:
    """The stored tensors of one packed layer. Taking one checks its type and shape."""

    def __init__(self, weights: Weights, tensors: dict[str, LazyTensor], module: str, method: str) -> None:
        self._weights, self._tensors, self.module, self.method = weights, tensors, module, method
        self.label, self.bytes = f"{module}.weight in {weights.name}", 0

    def has(self, part: str) -> bool:
        return f"{self.module}.{part}" in self._tensors

    def shape(self, part: str, dimensions: int = 2) -> tuple[int, ...]:
        tensor = self._tensor(part)
        if len(tensor.shape) != dimensions or not all(tensor.shape):
            raise CheckpointError(f"{tensor.label} has the wrong shape for {self.method}: it is {list(tensor.shape)}")
        return tensor.shape

    def dtype(self, part: str) -> str:
        return self._tensor(part).dtype

    def take(self, part: str, shape: tuple[int, ...], *dtypes: str) -> Source:
        """Without `dtypes`, a float tensor."""
        tensor, name = self._tensor(part), f"{self.module}.{part}"
        if tensor.shape != shape or not (tensor.dtype in dtypes if dtypes else tensor.is_float):
            raise CheckpointError(
                f"{tensor.label} has the wrong shape or type: it is {tensor.dtype} {list(tensor.shape)}, but with "
                f"this {self.method} layer's settings and other tensors it must be "
                f"{dtypes[0] if dtypes else 'float'} {list(shape)}"
            )
        del self._tensors[name]
        self.bytes += self._weights.checkpoint.tensors[name].nbytes
        return self._weights.source(name)

    def groups(self, part: str | None, inputs: int, size: int, count: int) -> np.ndarray:
        """Each input's group: as stored under `part`, else in runs of `size`."""
        if part is not None and self.has(part):
            label = self._tensor(part).label
            stored = np.array(self.take(part, (inputs,), "int32", "int64")())
            if stored.min() >= 0 and stored.max() < count:
                return stored
            if (stored != -1).any():  # That is how compressed-tensors says that it has no order.
                wrong = stored[(stored < 0) | (stored >= count)][0]
                raise CheckpointError(f"{label} has the group index {wrong}, out of range for {count} groups")
        return np.arange(inputs, dtype=np.int32) // size

    def _tensor(self, part: str) -> LazyTensor:
        if not self.has(part):
            raise CheckpointError(f"{self._weights.name} is saved with {self.method}, but lacks {self.module}.{part}")
        return self._tensors[f"{self.module}.{part}"]


@dataclass(frozen=True, kw_only=True)
class GroupedMatrix:
    """`weight[o, i] = scales[o, groups[i]] * (integers[o, i] - zero_points[o, groups[i]])`. Readers give rows."""

    label: str
    shape: tuple[int, int]
    bits: int
    groups: np.ndarray
    integers: RowReader
    scales: RowReader
    zero_points: RowReader

    def tensor(self, parts: Parts, dtype: str) -> LazyTensor:
        zero_points = self.zero_points(slice(0, self.shape[0]))
        holders = holders_of(self.bits, (int(zero_points.min()), int(zero_points.max())))
        name, order = f"{self.bits}-bit {parts.method}", np.argsort(self.groups, kind="stable").astype(np.uint32)
        if not _fill_blocks(self.groups[order]):
            holders, name = (), f"{name} with short groups"
        elif not _fill_blocks(self.groups):  # Sorted by their groups, the inputs fill blocks.
            shared = order.tobytes()
            holders = tuple(replace(form, order=shared) for form in sorted(holders, key=lambda form: form.bits))
        packing = Packing(name, 8 * parts.bytes / (self.shape[0] * self.shape[1]), holders)
        return packed(self.label, self.shape, dtype, packing, self._values, self._blocks)

    @cached_property
    def _run(self) -> int:
        """A number of neighbouring inputs that always share their group."""
        return int(np.gcd.reduce(np.flatnonzero(np.diff(self.groups)) + 1, initial=self.shape[1]))

    def _fields(self, rows: Rows, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        span = slice(*bounds(rows, self.shape[0]))
        scales = widened(self.scales(span))
        if not np.isfinite(scales).all():
            raise CheckpointError(f"{self.label} is damaged: a scale is NaN or infinite")
        integers = self.integers(span)[:, : self.shape[1]]
        return integers, scales.take(groups, axis=1), self.zero_points(span).take(groups, axis=1)

    def _values(self, rows: Rows) -> np.ndarray:
        integers, scales, zero_points = self._fields(rows, self.groups[:: self._run])
        values = integers.astype(np.float32, order="C").reshape(len(integers), -1, self._run)
        values -= zero_points[..., None].astype(np.float32)
        values *= scales[..., None]
        return values.reshape(integers.shape)

    def _blocks(self, form: BlockFormat, rows: Rows) -> np.ndarray:
        order = column_order(form)
        integers, scales, zero_points = self._fields(
            rows, (self.groups if order is None else self.groups[order])[::BLOCK]
        )
        integers = integers if order is None else integers.take(order, axis=1)
        fields = whole_blocks(integers).reshape(-1, BLOCK), scales.reshape(-1, 1), zero_points.reshape(-1, 1)
        return integer_blocks(*fields, form).reshape(len(integers), -1)


def _fill_blocks(groups: np.ndarray) -> bool:
    by_block = whole_blocks(groups[None]).reshape(-1, BLOCK)
    return bool((by_block == by_block[:, :1]).all())


def decode_layers(
    weights: Weights, method: str, marker: str, matrix: Callable[[Parts], GroupedMatrix], scale: str
) -> Weights:
    """Each layer that has a tensor `marker` gets a float weight in place of its packed parts."""
    tensors, widths = dict(weights.tensors), set()
    for module in [name.removesuffix(f".{marker}") for name in weights.tensors if name.endswith(f".{marker}")]:
        parts, name = Parts(weights, tensors, module, method), f"{module}.weight"
        dtype = parts.dtype(scale)
        found = matrix(parts)
        if (wanted := weights.shape_of(name)) not in (None, found.shape):
            raise CheckpointError(
                f"{found.label} has the wrong shape: it unpacks to {list(found.shape)}, but config.json describes "
                f"{list(wanted or ())}"
            )
        if name in tensors:
            raise CheckpointError(f"{weights.name} has both {name} and {module}.{marker}")
        tensors[name] = found.tensor(parts, dtype)
        widths.add(found.bits)
    if not widths:
        raise CheckpointError(f"{weights.name} says that it is quantised with {method}, but has no {marker} tensors")
    stored = f"{'/'.join(map(str, sorted(widths)))}-bit {method}"
    return replace(weights, tensors=tensors, config=unquantized(weights.config), stored_quant=stored)


def group_size(stated: object, inputs: int, parts: Parts) -> int:
    """-1 means one group for each row."""
    if type(stated) is not int or stated == 0 or stated < -1:
        raise CheckpointError(f"{parts.label} cannot have the group size {stated!r:.40}")
    return inputs if stated == -1 else min(stated, inputs)
