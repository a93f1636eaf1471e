"""Writing a model as one GGUF file, a few rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as GgmlType
from tqdm import tqdm

from lmkin.architecture import Rotary
from lmkin.checkpoints.atomic import atomic_file, check_room
from lmkin.errors import UsageError
from lmkin.export import gguf_vocabulary, modelfile
from lmkin.export.source import Source
from lmkin.export.weights import Part, Read, joined_shape
from lmkin.lowbit.block_format import BLOCK, BlockFormat, block_format
from lmkin.lowbit.formats import quantize, quantize_scaled_integers

_FOR_STOCK_TYPE = {"llama": "llama", "qwen2": "qwen2", "glm": "chatglm"}
_TENSORS = {
    "attention_norm": "attn_norm",
    "q": "attn_q",
    "k": "attn_k",
    "v": "attn_v",
    "out": "attn_output",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
}
_FUSED_TENSORS = {**_TENSORS, "q": "attn_qkv", "k": "attn_qkv", "v": "attn_qkv", "gate": "ffn_up"}
_FLOAT_TYPES = {"float32": GgmlType.F32, "float16": GgmlType.F16, "bfloat16": GgmlType.BF16}
# llama.cpp has one architecture with ALiBi, RMS norms and a gated MLP, and it takes this depth to mean ALiBi.
_ALIBI_ARCHITECTURE, _ALIBI_LAYERS = "baichuan", 40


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


def write_gguf(source: Source, target: Path, form: BlockFormat | None, *, overwrite: bool) -> list[Path]:
    stored = source.weights.low_bit
    if stored and form not in (None, stored):
        raise UsageError(
            f"{source.resolved.folder} is already {stored.name}, and rounding twice loses accuracy. Leave --low-bit "
            "out, or export the float model."
        )
    name, length = _architecture_name(source), source.context_length()
    writer = gguf.GGUFWriter(None, name)
    _describe(writer, source, length, stored or form)
    gguf_vocabulary.add_vocabulary(writer, source)
    tensors = _tensors(source, name, form)
    for tensor_name, tensor in tensors.items():
        writer.add_tensor_info(tensor_name, tensor.shape, np.dtype(np.float32), tensor.nbytes, tensor.ggml_type)
    total = sum(tensor.nbytes for tensor in tensors.values())
    check_room(target, total)
    recipe, recipe_path = modelfile.text(source, target, length), modelfile.path_beside(target)
    inputs = [source.resolved.folder]
    # The Modelfile appears last, so it never points at a file that is not there.
    with (
        atomic_file(recipe_path, overwrite=overwrite or modelfile.is_for(recipe_path, target)) as staged_recipe,
        atomic_file(target, overwrite=overwrite, inputs=inputs) as staged,
        tqdm(total=total, desc="Exporting", unit="B", unit_scale=True, leave=False, disable=None) as progress,
    ):
        staged_recipe.write_text(recipe, encoding="utf-8")
        try:
            writer.write_header_to_file(staged)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor in tensors.values():
                writer.write_tensor_data(tensor)  # type: ignore[arg-type]
                progress.update(tensor.nbytes)
        finally:
            writer.close()
    return [target, recipe_path]


def _architecture_name(source: Source) -> str:
    architecture = source.architecture
    is_square = architecture.num_heads * architecture.head_dim == architecture.hidden_size
    if isinstance(architecture.positions, Rotary):
        name = _FOR_STOCK_TYPE[source.stock_type()]
    elif architecture.num_layers != _ALIBI_LAYERS or architecture.qkv_bias:
        raise UsageError(
            f"llama.cpp applies ALiBi to this kind of network only if it has {_ALIBI_LAYERS} layers and no biases. "
            f"This {source.name} has {architecture.num_layers} layers, so llama.cpp would compute another model."
        )
    else:
        name = _ALIBI_ARCHITECTURE
    if name != "llama" and not is_square:
        raise UsageError(
            f"llama.cpp's {name} needs the heads to add up to the hidden size, and those of {source.name} do not."
        )
    return name


def _describe(writer: gguf.GGUFWriter, source: Source, length: int, form: BlockFormat | None) -> None:
    architecture, rotary = source.architecture, source.architecture.positions
    writer.add_name(source.resolved.model_id or source.resolved.folder.name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{form.ggml_name if form else 'F16'}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(architecture.vocab_size)
    writer.add_context_length(length)
    writer.add_embedding_length(architecture.hidden_size)
    writer.add_feed_forward_length(architecture.mlp_size)
    writer.add_block_count(architecture.num_layers)
    writer.add_head_count(architecture.num_heads)
    writer.add_head_count_kv(architecture.num_kv_heads)
    writer.add_key_length(architecture.head_dim)
    writer.add_value_length(architecture.head_dim)
    writer.add_layer_norm_rms_eps(architecture.norm_eps)
    if isinstance(rotary, Rotary):
        writer.add_rope_dimension_count(rotary.dims)
        writer.add_rope_freq_base(rotary.base)
        if rotary.position_divisor != 1:
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rotary.position_divisor)


def _tensors(source: Source, architecture_name: str, form: BlockFormat | None) -> dict[str, _Tensor]:
    weights = source.weights
    names = _FUSED_TENSORS if architecture_name == "chatglm" else _TENSORS
    grouped: dict[str, list[Part]] = {"token_embd.weight": [weights.embedding]}
    for index, block in enumerate(weights.blocks(interleaved=architecture_name != "qwen2")):
        for key, part in block.items():
            role, kind = key.split(".")
            grouped.setdefault(f"blk.{index}.{names[role]}.{kind}", []).append(part)
    grouped["output_norm.weight"] = [weights.final_norm]
    if not weights.tied or architecture_name == _ALIBI_ARCHITECTURE:
        grouped["output.weight"] = [weights.head]
    # As in `lmkin quantize`: an embedding stays in float, or takes 8 bits if it is also the head.
    forms = {"token_embd.weight": block_format("sym_int8") if form and weights.tied else None}
    return {name: _tensor(parts, forms.get(name, form), source) for name, parts in grouped.items()}


def _tensor(parts: list[Part], form: BlockFormat | None, source: Source) -> _Tensor:
    shape, stored = joined_shape(parts), parts[0].form
    fits_blocks = len(shape) == 2 and shape[1] % BLOCK == 0

    def tensor(ggml_type: GgmlType, chunks: Callable[[Part], Iterator[torch.Tensor]]) -> _Tensor:
        return _Tensor(shape, ggml_type, lambda: (chunk for part in parts for chunk in chunks(part)))

    if source.weights.low_bit:  # Nothing is rounded again.
        if stored and fits_blocks and all(part.form == stored for part in parts):
            return tensor(GgmlType[stored.ggml_name], lambda part: part.chunks(cast(Read, part.blocks)))
        is_plain = len(shape) == 2 and len(parts) == 1 and not stored
        dtype = parts[0].dtype if is_plain and parts[0].dtype in _FLOAT_TYPES else "float32"
    elif form and fits_blocks:
        bits = source.architecture.packed_bits
        return tensor(GgmlType[form.ggml_name], lambda part: part.chunks(_quantizing(part, form, bits)))
    else:
        dtype = "float16" if len(shape) == 2 else "float32"
    return tensor(_FLOAT_TYPES[dtype], lambda part: part.floats(getattr(torch, dtype)))


def _quantizing(part: Part, form: BlockFormat, packed_bits: int | None) -> Read:
    read = part.open()

    def read_blocks(rows: slice) -> torch.Tensor:
        values, blocks = read(rows), None
        if packed_bits and part.scales is not None:  # The vendor's integers go over as they are.
            scales = part.scales(rows).float()
            integers = (values / scales[:, None]).nan_to_num().round().to(torch.int8)
            blocks = quantize_scaled_integers(integers, scales, packed_bits, form)
        return quantize(values, form, name=part.name) if blocks is None else blocks

    return read_blocks
