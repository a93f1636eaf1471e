"""lmkin's own low-bit folder. docs/low-bit-format.md describes it."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from lmkin.checkpoints.jsonfile import parse_json
from lmkin.checkpoints.tensor_info import COMPUTE_DTYPES
from lmkin.errors import CheckpointError, from_a_newer_lmkin
from lmkin.weights.block_formats import HELD_FORMATS, MIXES, BlockFormat, saved_format
from lmkin.weights.encoding import Weights
from lmkin.weights.tensor import LazyTensor, in_blocks

CONFIG_KEY = "lmkin_low_bit"
FORMAT_VERSION = 2
_TYPES_OF_VERSION_1 = ("sym_int4", "asym_int4", "sym_int5", "asym_int5", "sym_int8", "iq4_nl")


def version_for(forms: Iterable[BlockFormat]) -> int:
    """The oldest that holds them, so that an older lmkin either opens the folder or asks to be upgraded."""
    return 1 if all(form.name in _TYPES_OF_VERSION_1 and not form.order for form in forms) else FORMAT_VERSION


def decode(weights: Weights) -> Weights:
    if CONFIG_KEY not in weights.config:
        return weights
    checkpoint, folder, tensors = weights.checkpoint, weights.checkpoint.folder, dict(weights.tensors)
    record = weights.config[CONFIG_KEY] if isinstance(weights.config[CONFIG_KEY], dict) else {}
    version = record.get("format_version")
    if type(version) is not int or version < 1:
        raise CheckpointError(f"{folder}/config.json has no valid format_version under {CONFIG_KEY}")
    if version > FORMAT_VERSION:
        raise from_a_newer_lmkin(folder, f"low-bit format version {version}")
    if isinstance(dtype := record.get("dtype"), str) and dtype not in COMPUTE_DTYPES:
        raise from_a_newer_lmkin(folder, f"the dtype {dtype!r:.40}")
    saved = saved_format(record.get("type"), folder, MIXES | HELD_FORMATS)
    if CONFIG_KEY not in checkpoint.metadata:
        raise CheckpointError(
            f"{folder}'s config.json says that it is low-bit, but its weight files do not. "
            "Save it again with save_low_bit."
        )
    manifest = parse_json(str(checkpoint.metadata[CONFIG_KEY]).encode(errors="replace"), f"the metadata in {folder}")
    for name, entry in manifest.items():
        match entry:
            case {"type": str(kind), "shape": [int(rows), int(columns)], **more} if rows > 0 < columns:
                order = more.pop("order", None)
                if more:
                    raise from_a_newer_lmkin(folder, f"the field {next(iter(more))!r:.40} for {name}")
                form = saved_format(kind, folder, HELD_FORMATS)
                if columns % form.block_size and not form.is_plain:
                    raise CheckpointError(f"the metadata in {folder} gives {name} a width that {kind} cannot have")
            case _:
                raise CheckpointError(f"the metadata in {folder} gives {name} no valid type and shape")
        found, expected = tensors.get(name), (rows, form.row_bytes(columns))
        if found is None:
            raise CheckpointError(f"{folder} lacks {name}")
        if (found.shape, found.dtype) != (expected, "uint8"):
            raise CheckpointError(
                f"{name} in {folder} has the wrong size: it is {found.dtype} {list(found.shape)}, but "
                f"{rows} x {columns} values in {form.name} take uint8 {list(expected)}"
            )
        if order is not None:
            form = replace(form, order=_take_order(weights, tensors, str(order), columns))
        tensors[name] = in_blocks(found.label, (rows, columns), form, partial(checkpoint.read_bytes, name))
    config = {key: value for key, value in weights.config.items() if key != CONFIG_KEY}
    return replace(weights, tensors=tensors, config=config, stored_quant=saved.name, form=saved)


def _take_order(weights: Weights, tensors: dict[str, LazyTensor], name: str, columns: int) -> bytes:
    found = tensors.pop(name, None)
    order = weights.source(name)() if found and (found.shape, found.dtype) == ((columns,), "int32") else None
    if order is None or not np.array_equal(np.sort(order), np.arange(columns)):
        raise CheckpointError(f"{name:.200} in {weights.checkpoint.folder} is missing, or no order of {columns} inputs")
    return order.tobytes()
