"""The weights that bigdl-llm 2.4 and ipex-llm 2.2 saved: flat bytes, in blocks of 64 values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import CheckpointError
from lmkin.lowbit.block_format import BLOCK, BlockFormat

if TYPE_CHECKING:
    from torch import Tensor

CONFIG_KEY = "bigdl_transformers_low_bit"
_BLOCK = 64
_FUSED = "qkv_proj.weight"
_FUSED_PARTS = ("q_proj.weight", "k_proj.weight", "v_proj.weight")


@dataclass(frozen=True)
class Span:
    """Where a linear weight's rows lie within a stored tensor."""

    stored_name: str
    dtype: str
    first_row: int
    shape: tuple[int, int]


def locate(
    checkpoint: Checkpoint, form: BlockFormat, shape_of: Callable[[str], tuple[int, int] | None]
) -> dict[str, Span]:
    """The packed weights, and the parts of those that ipex-llm fused, by the names that the model has for them."""
    spans = {}
    for stored_name, info in checkpoint.tensors.items():
        packed = info.dtype == "uint8" and stored_name.endswith(".weight")
        fused = stored_name.endswith(_FUSED) and shape_of(stored_name) is None
        if not packed and not fused:
            continue
        names = [stored_name.removesuffix(_FUSED) + part for part in _FUSED_PARTS] if fused else [stored_name]
        rows = columns = 0
        for name in names:
            if (shape := shape_of(name)) is None:
                raise CheckpointError(
                    f"{stored_name} in {checkpoint.folder} is not a linear layer of this model. IPEX-LLM rewrites some "
                    "architectures as it loads them; quantise the float model again."
                )
            spans[name] = Span(stored_name, info.dtype, rows, shape)
            rows, columns = rows + shape[0], shape[1]
        expected = (rows * _row_bytes(form, columns),) if packed else (rows, columns)
        if info.shape != expected or (packed and columns % _BLOCK):
            raise CheckpointError(
                f"{stored_name} in {checkpoint.folder} has the wrong size: it is {list(info.shape)}, but {rows} x "
                f"{columns} values in {form.name if packed else info.dtype} take {list(expected)}. It is damaged, or "
                "was saved in another type (as mixed_precision does); quantise the float model again."
            )
    return spans


def read(checkpoint: Checkpoint, span: Span, form: BlockFormat, rows: slice | None) -> "Tensor":
    """A run of rows as GGML blocks, or as floats if the layer was left in float."""
    import torch

    from lmkin.lowbit import reference

    start, stop, _ = (rows or slice(None)).indices(span.shape[0])
    step = _row_bytes(form, span.shape[1]) if span.dtype == "uint8" else 1
    data = checkpoint.read(span.stored_name, slice((span.first_row + start) * step, (span.first_row + stop) * step))
    if span.dtype != "uint8":
        return data
    blocks = data.view(-1, _row_bytes(form, _BLOCK))
    if form.bits == 8:  # The only type whose scale is float32.
        header, integers = blocks[:, :4].flatten().view(torch.float32)[:, None], blocks[:, 4:].view(torch.int8)
    else:
        header, integers = reference.split_fields(blocks, form)
    halves = reference.join_fields(header.repeat_interleave(2, dim=0), integers.reshape(-1, BLOCK), form)
    return halves.view(stop - start, -1)


def _row_bytes(form: BlockFormat, columns: int) -> int:
    return columns // _BLOCK * ((4 if form.bits == 8 else form.header_bytes) + _BLOCK * form.bits // 8)
