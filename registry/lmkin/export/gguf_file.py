"""Writing a model as one GGUF file, a few rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as GgmlType

from lmkin.architecture import GGUF_NAMES
from lmkin.checkpoints.atomic import atomic_file, check_room
from lmkin.errors import UsageError
from lmkin.export import gguf_vocabulary
from lmkin.export.gguf_metadata import network_keys, rotary_tensors
from lmkin.export.model import ExportedModel, float_chunks, runs
from lmkin.export.modelfile import Modelfile
from lmkin.modeling.lowbit.formats import block_reader
from lmkin.progress import byte_bar
from lmkin.weights.block_formats import BLOCK, TIED_FORMAT, BlockFormat
from lmkin.weights.folder import is_packed, with_block_type
from lmkin.weights.tensor import LazyTensor

_FLOAT_TYPES = {"float32": GgmlType.F32, "float16": GgmlType.F16, "bfloat16": GgmlType.BF16}


@dataclass(frozen=True)
class _Tensor:
    """Stands in for an array in `GGUFWriter.write_tensor_data`, which needs only its size and `tofile`."""

    shape: tuple[int, ...]
    ggml_type: GgmlType
    chunks: Callable[[], Iterator[torch.Tensor]]

    @property
    def nbytes(self) -> int:
        values, size = gguf.GGML_QUANT_SIZES[self.ggml_type]
        return math.prod(self.shape) // values * size

    def tofile(self, file: IO[bytes]) -> None:
        for chunk in self.chunks():
            file.write(chunk.contiguous().view(torch.uint8).numpy().data)


def write_gguf(model: ExportedModel, target: Path, form: BlockFormat | None, *, overwrite: bool) -> list[Path]:
    stored = model.low_bit
    if stored and form not in (None, stored) and not is_packed(model.resolved):
        raise UsageError(
            f"{model.resolved.folder} is already {stored.name}, and rounding twice loses accuracy. Leave --low-bit "
            "out, or export the float model."
        )
    writer, length = gguf.GGUFWriter(None, model.target.name), model.context_length()
    _describe(writer, model, length, form or stored)
    gguf_vocabulary.add_vocabulary(writer, model)
    tensors = _tensors(model, form)
    for tensor_name, tensor in tensors.items():
        writer.add_tensor_info(tensor_name, tensor.shape, np.dtype(np.float32), tensor.nbytes, tensor.ggml_type)
    total = sum(tensor.nbytes for tensor in tensors.values())
    check_room(target, total)
    modelfile = Modelfile(model, target, length, overwrite=overwrite)
    inputs = [model.resolved.folder]
    with (
        atomic_file(target, overwrite=overwrite, inputs=inputs) as staged,
        byte_bar("Exporting", total) as progress,
    ):
        try:
            writer.write_header_to_file(staged)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor in tensors.values():
                writer.write_tensor_data(tensor)  # type: ignore[arg-type]
                progress.update(tensor.nbytes)
        finally:
            writer.close()
    # It appears last, so it never points at a file that is not there.
    return [target, modelfile.write()]


def _describe(writer: gguf.GGUFWriter, model: ExportedModel, length: int, form: BlockFormat | None) -> None:
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{form.ggml_name if form else 'F16'}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    named = {gguf.Keys.General.NAME: (model.resolved.hub and model.resolved.model_id) or model.resolved.folder.name}
    for key, value in (named | network_keys(model.architecture, model.target, length)).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int and value >= 0 else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)


def _tensors(model: ExportedModel, form: BlockFormat | None) -> dict[str, _Tensor]:
    architecture, names = model.architecture, model.target.names or GGUF_NAMES
    # As in `lmkin quantize`: an embedding stays in float, or takes 8 bits if it is also the head.
    forms = {f"{names.embedding}.weight": TIED_FORMAT if form and model.weights.tied else None}
    tensors = {name: _floats(values) for name, values in rotary_tensors(architecture).items()}
    source_name = str(model.resolved.model_id or model.resolved.folder)
    for name, source in with_block_type(
        model.tensors(GGUF_NAMES), form, f"{names.embedding}.weight", source_name
    ).items():
        layer = name.split(".")[-2]
        if layer == names.router:  # A rounded router would choose other experts.
            tensors[name] = _Tensor(source.shape, GgmlType.F32, partial(float_chunks, source, "float32"))
            continue
        tensor = _tensor(source, forms.get(name, form), model)
        if architecture.experts and layer in (*names.expert_gate_up, names.expert_down):
            count = architecture.experts.count
            tensor = replace(tensor, shape=(count, source.shape[0] // count, *source.shape[1:]))
        tensors[name] = tensor
    return tensors


def _floats(values: np.ndarray) -> _Tensor:
    return _Tensor(values.shape, GgmlType.F32, lambda: iter([torch.from_numpy(values)]))


def _tensor(tensor: LazyTensor, form: BlockFormat | None, model: ExportedModel) -> _Tensor:
    is_matrix = len(tensor.shape) == 2
    form = tensor.form if model.low_bit else form  # Nothing is rounded again.
    if form and is_matrix and tensor.shape[1] % BLOCK == 0:
        return _Tensor(tensor.shape, GgmlType[form.ggml_name], lambda: map(block_reader(tensor, form), runs(tensor)))
    dtype = "float16" if is_matrix and not model.low_bit else "float32"
    if model.low_bit and is_matrix and not tensor.computed and tensor.dtype in _FLOAT_TYPES:
        dtype = tensor.dtype
    return _Tensor(tensor.shape, _FLOAT_TYPES[dtype], lambda: float_chunks(tensor, dtype))
