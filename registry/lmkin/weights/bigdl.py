"""The weights that bigdl-llm 2.4 and ipex-llm 2.2 saved: flat bytes, in blocks of 64 values."""

from dataclasses import replace
from functools import partial

import numpy as np

from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import CheckpointError
from lmkin.weights.block_formats import BLOCK, FORMATS, BlockFormat
from lmkin.weights.blocks import join_fields, split_fields
from lmkin.weights.encoding import Weights
from lmkin.weights.tensor import Rows, bounds, chosen_rows, in_blocks

CONFIG_KEY = "bigdl_transformers_low_bit"
_BLOCK = 64
_FUSED = "qkv_proj.weight"
_FUSED_PARTS = ("q_proj.weight", "k_proj.weight", "v_proj.weight")


def decode(weights: Weights) -> Weights:
    """The packed weights, and the parts of those that ipex-llm fused, by the names that the model has for them."""
    if weights.form or not weights.config.get(CONFIG_KEY):
        return weights
    checkpoint, tensors = weights.checkpoint, dict(weights.tensors)
    if (form := FORMATS.get(name := str(weights.config[CONFIG_KEY]))) is None:
        raise CheckpointError(
            f"{checkpoint.folder} was saved as {name!r:.40}; the types that lmkin reads are {', '.join(FORMATS)}. "
            "Quantise the float model again."
        )
    for stored_name, whole in weights.tensors.items():
        packed = whole.dtype == "uint8" and stored_name.endswith(".weight")
        fused = stored_name.endswith(_FUSED) and weights.shape_of(stored_name) is None
        if not packed and not fused:
            continue
        names = [stored_name.removesuffix(_FUSED) + part for part in _FUSED_PARTS] if fused else [stored_name]
        spans, rows, columns = {}, 0, 0
        for name in names:
            if (shape := weights.shape_of(name)) is None:
                raise CheckpointError(
                    f"{whole.label} is not a linear layer of this model. IPEX-LLM rewrites some architectures as it "
                    "loads them; quantise the float model again."
                )
            spans[name], rows, columns = (rows, rows + shape[0]), rows + shape[0], shape[1]
        expected = (rows * _row_bytes(form, columns),) if packed else (rows, columns)
        if whole.shape != expected or (packed and columns % _BLOCK):
            raise CheckpointError(
                f"{whole.label} has the wrong size: it is {list(whole.shape)}, but {rows} x {columns} values in "
                f"{form.name if packed else whole.dtype} take {list(expected)}. It is damaged, or was saved in "
                "another type (as mixed_precision does); quantise the float model again."
            )
        if packed:
            read = partial(_read, checkpoint, stored_name, (rows, columns), form)
            whole = in_blocks(whole.label, (rows, columns), form, read)
        del tensors[stored_name]
        tensors |= {name: chosen_rows(whole, np.arange(*span)) for name, span in spans.items()}
    config = {key: value for key, value in weights.config.items() if not key.startswith("bigdl_")}
    return replace(weights, tensors=tensors, config=config, stored_quant=form.name, form=form)


def _read(checkpoint: Checkpoint, name: str, shape: tuple[int, int], form: BlockFormat, rows: Rows) -> np.ndarray:
    (start, stop), step = bounds(rows, shape[0]), _row_bytes(form, shape[1])
    blocks = checkpoint.read_bytes(name, slice(start * step, stop * step)).reshape(-1, _row_bytes(form, _BLOCK))
    if form.bits == 8:  # The only type whose scale is float32.
        header, integers = blocks[:, :4].copy().view(np.float32), blocks[:, 4:].view(np.int8)
    else:
        header, integers = split_fields(blocks, form)
    return join_fields(header.repeat(2, axis=0), integers.reshape(-1, BLOCK), form).reshape(stop - start, -1)


def _row_bytes(form: BlockFormat, columns: int) -> int:
    return columns // _BLOCK * ((4 if form.bits == 8 else form.header_bytes) + _BLOCK * form.bits // 8)
