"""The base model as float tensors, whatever form it is stored in."""

from dataclasses import dataclass, replace

import torch

from lmkin.architecture import Architecture
from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import CheckpointError, UsageError
from lmkin.lowbit.folder import is_low_bit
from lmkin.merging import bnb, paddle_quant
from lmkin.merging.config_edits import Config, unquantized
from lmkin.merging.sources import Reader, Rows, Source, stored
from lmkin.resolve import ResolvedModel


@dataclass(frozen=True)
class Base:
    name: str
    """Names it in messages."""
    tensors: dict[str, Source]
    config: Config
    architecture: Architecture | None
    load_dtype: str | None
    is_paddle: bool
    stored_quant: str | None = None
    """How its files are quantised."""


def open_base(resolved: ResolvedModel, checkpoint: Checkpoint) -> Base:
    config, name, tensors = resolved.config, str(resolved.model_id or resolved.folder), stored(checkpoint)
    if is_low_bit(config):
        raise UsageError(
            f"{name} is a low-bit folder. Merge into the float model, then run `lmkin quantize`. An adapter that was "
            "trained on the low-bit folder itself has no exact merge: run it with `lmkin chat --adapter`"
        )
    is_paddle = checkpoint.files[0].suffix == ".pdparams" or checkpoint.metadata.get("format") in ("np", "paddle", "pd")
    if is_paddle and checkpoint.files[0].suffix != ".pdparams":
        # Other tools save NumPy arrays too.
        is_paddle = "paddlenlp_version" in config or any(key.startswith("llama.") for key in tensors)

    architecture = None if is_paddle else resolved.architecture
    quantization = config.get("quantization_config")
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if is_paddle:
        unpacked, stored_quant = paddle_quant.unpack(tensors, config)
    elif architecture and architecture.packed_bits:
        unpacked, stored_quant = _unpack(tensors, architecture.packed_bits), f"int{architecture.packed_bits}"
    elif method in (None, "bitsandbytes"):
        unpacked, stored_quant = bnb.unpack(tensors)
    else:
        raise UsageError(
            f"{name} is quantised with {method}, which cannot be merged into. Use the float model that it was made from"
        )
    if not is_paddle and quantization and not stored_quant:
        raise CheckpointError(f"{name} has a quantization_config, but no tensors in bitsandbytes' form")
    config = unquantized(config) if stored_quant else config
    load_dtype = resolved.dtype if resolved.dtype in ("float32", "float16", "bfloat16") else None
    return Base(name, unpacked, config, architecture, load_dtype, is_paddle, stored_quant)


def _unpack(tensors: dict[str, Source], bits: int) -> dict[str, Source]:
    """Undo `Architecture.packed_bits`."""
    unpacked = dict(tensors)
    for name, source in tensors.items():
        if source.dtype == "int8":
            scale = unpacked.pop(f"{name}_scale", None)
            if scale is None or len(source.shape) != 2 or scale.shape != source.shape[:1]:
                raise CheckpointError(f"{source.label} is packed, but has no {name}_scale with a value for each row")
            unpacked[name] = _unpacked(source, scale, bits)
    return unpacked


def _unpacked(packed: Source, scale: Source, bits: int) -> Source:
    def open_unpacked(device: torch.device) -> Reader:
        read, scales = packed.open(device), scale.floats(device)[:, None]

        def read_unpacked(rows: Rows) -> torch.Tensor:
            values = read(rows)
            if bits == 4:
                values = torch.stack([values >> 4, values << 4 >> 4], dim=-1).flatten(1)
            return values * scales[rows or slice(None)]

        return read_unpacked

    shape = (packed.shape[0], packed.shape[1] * 8 // bits)
    return replace(packed, shape=shape, dtype=scale.dtype, open=open_unpacked, computed=True)
