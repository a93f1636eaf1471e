"""lmkin's own low-bit folder. docs/low-bit-format.md describes it."""

from dataclasses import replace
from functools import partial

from lmkin.checkpoints.jsonfile import parse_json
from lmkin.errors import CheckpointError
from lmkin.weights.block_formats import FORMATS, saved_format
from lmkin.weights.encoding import Weights
from lmkin.weights.tensor import in_blocks

CONFIG_KEY = "lmkin_low_bit"
FORMAT_VERSION = 1


def decode(weights: Weights) -> Weights:
    if CONFIG_KEY not in weights.config:
        return weights
    checkpoint, folder, tensors = weights.checkpoint, weights.checkpoint.folder, dict(weights.tensors)
    record = weights.config[CONFIG_KEY] if isinstance(weights.config[CONFIG_KEY], dict) else {}
    version = record.get("format_version")
    if type(version) is not int or version < 1:
        raise CheckpointError(f"{folder}/config.json has no valid format_version under {CONFIG_KEY}")
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{folder} has low-bit format version {version}, and this lmkin reads up to version {FORMAT_VERSION}. "
            "Upgrade lmkin."
        )
    saved = saved_format(record.get("type"), folder)
    if CONFIG_KEY not in checkpoint.metadata:
        raise CheckpointError(
            f"{folder}'s config.json says that it is low-bit, but its weight files do not. "
            "Save it again with save_low_bit."
        )
    manifest = parse_json(str(checkpoint.metadata[CONFIG_KEY]).encode(errors="replace"), f"the metadata in {folder}")
    for name, entry in manifest.items():
        match entry:
            case {"type": str(kind), "shape": [int(rows), int(columns)]} if kind in FORMATS and rows > 0 < columns:
                form = FORMATS[kind]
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
        tensors[name] = in_blocks(found.label, (rows, columns), form, partial(checkpoint.read_bytes, name))
    config = {key: value for key, value in weights.config.items() if key != CONFIG_KEY}
    return replace(weights, tensors=tensors, config=config, stored_quant=saved.name, form=saved)
