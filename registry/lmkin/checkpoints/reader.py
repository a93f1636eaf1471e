"""Reading a checkpoint a tensor, or a few rows, at a time."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lmkin.checkpoints.layout import MODEL_FILES, locate_weights
from lmkin.checkpoints.safetensors_header import read_safetensors_header
from lmkin.checkpoints.tensor_info import DTYPES, TensorInfo, byte_count
from lmkin.checkpoints.torch_header import read_torch_header
from lmkin.errors import CheckpointError, StorageError
from lmkin.gguf.files import is_gguf_name
from lmkin.gguf.header import read_gguf_header

if TYPE_CHECKING:
    import numpy as np
    import torch


class Checkpoint:
    """The weights in `folder`. Opening checks every header and reads no data; `read` is safe from several threads.

    `names` are the weight files to look for, in order of preference. Paddle's uint16 appears as bfloat16.
    """

    def __init__(self, folder: str | Path, names: Sequence[str] = MODEL_FILES) -> None:
        self.folder = Path(folder)
        self.files, index = locate_weights(folder, names)
        self.tensors: dict[str, TensorInfo] = {}
        self.metadata: dict[str, str] = {}
        for file in self.files:
            tensors, metadata = read_header(file)
            self.metadata |= metadata
            for name, info in tensors.items():
                if index is not None and name not in index:
                    raise CheckpointError(f"{file} holds {name}, which the index beside it does not list")
                if name in self.tensors:
                    raise CheckpointError(f"{name} is in both {self.tensors[name].file} and {file}")
                self.tensors[name] = info
        for name, file in (index or {}).items():
            if name not in self.tensors or self.tensors[name].file != file:
                raise CheckpointError(f"{file} lacks {name}, which the index beside it places there")

    def read(self, name: str, rows: slice | None = None) -> "torch.Tensor":
        """A fresh, contiguous copy of the tensor, or of a run of its rows, in its stored dtype."""
        import torch

        if name not in self.tensors:
            raise CheckpointError(f"{self.folder} has no tensor {name}")
        info = self.tensors[name]
        dtype = getattr(torch, info.dtype)
        if rows is not None:
            if info.pieces:
                return self.read(name)[rows].clone()
            info = _rows_of(info, rows)
        if not info.nbytes:
            return torch.empty(info.shape, dtype=dtype)
        raw = torch.empty(info.extent, dtype=torch.uint8)
        _fill(raw.numpy().data, info, name)
        if info.strides is None:
            return raw.view(dtype).view(info.shape)
        return raw.view(dtype).as_strided(info.shape, info.strides).clone(memory_format=torch.contiguous_format)

    def read_bytes(self, name: str, rows: slice | None = None) -> "np.ndarray":
        """The same as uint8 `[rows, bytes]`, without torch, for a tensor that is stored row after row."""
        import numpy as np

        info = _rows_of(self.tensors[name], rows or slice(None))
        if info.strides or self.tensors[name].pieces:
            raise CheckpointError(f"{name} in {info.file} is not stored row after row")
        raw = np.empty(info.nbytes, np.uint8)
        _fill(raw.data, info, name)
        return raw.reshape(info.shape[0], byte_count(info.shape[1:], info.dtype))


def mapped_rows(info: TensorInfo, rows: slice | None = None) -> "np.ndarray":
    """A read-only map of a tensor that is stored row after row. uint16 stands for bfloat16."""
    import numpy as np

    from lmkin.checkpoints.maps import map_tensor

    info, dtype = _rows_of(info, rows) if rows else info, "uint16" if info.dtype == "bfloat16" else info.dtype
    if not info.nbytes:
        return np.empty(info.shape, dtype)
    try:
        return map_tensor(info, dtype)
    except OSError as error:
        raise StorageError(f"cannot read {info.file}: {error.strerror}") from error
    except ValueError:
        raise CheckpointError(f"{info.file} is truncated") from None


def row_chunks(shape: tuple[int, ...], elements: int = 2**21) -> Iterator[slice | None]:
    """Arguments for `Checkpoint.read` that cover a tensor in order, about `elements` at a time."""
    if not shape or not math.prod(shape):
        yield None
        return
    step = max(1, elements // math.prod(shape[1:]))
    for start in range(0, shape[0], step):
        yield slice(start, min(start + step, shape[0]))


def read_header(file: Path) -> tuple[dict[str, TensorInfo], dict[str, str]]:
    """The tensors and metadata of one weight file, which must be complete."""
    metadata: dict[str, str] = {}
    try:
        with file.open("rb") as stream:
            if stream.read(24) == b"version https://git-lfs.":
                raise CheckpointError(f"{file} is a Git LFS pointer, not the weights; run `git lfs pull`")
        if file.suffix == ".safetensors":
            tensors, metadata = read_safetensors_header(file)
        elif is_gguf_name(file):
            header = read_gguf_header(file)
            tensors = {name: TensorInfo(**one._asdict()) for name, one in header.tensors.items()}
            metadata = {key: str(value) for key, value in header.metadata.items() if key.startswith("lmkin_")}
        elif file.suffix == ".pdparams":
            from lmkin.checkpoints.paddle_header import read_paddle_header

            tensors = read_paddle_header(file)
        else:
            tensors = read_torch_header(file)
        size = file.stat().st_size
    except OSError as error:
        raise StorageError(f"cannot read {file}: {error.strerror}") from error
    for name, info in tensors.items():
        if not info.pieces and info.nbytes and info.offset + info.extent > size:
            raise CheckpointError(f"{file} is truncated: it ends before {name} is complete; download it again")
        if info.dtype == "uint16" and metadata.get("format") in ("np", "paddle", "pd"):
            tensors[name] = dataclasses.replace(info, dtype="bfloat16")
    return tensors, metadata


def _rows_of(info: TensorInfo, rows: slice) -> TensorInfo:
    start, stop, step = rows.indices(info.shape[0])
    if step != 1:
        raise ValueError("rows must be consecutive")
    stride = math.prod(info.shape[1:]) if info.strides is None else info.strides[0]
    offset = info.offset + start * stride * DTYPES[info.dtype][1]
    return TensorInfo((max(stop - start, 0), *info.shape[1:]), info.dtype, info.file, offset, info.strides)


def _fill(buffer: memoryview, info: TensorInfo, name: str) -> None:
    filled = 0
    try:
        with info.file.open("rb") as file:
            if not info.pieces:
                file.seek(info.offset)
                filled = file.readinto(buffer)
            for piece in info.pieces:
                file.seek(piece.offset)
                data = file.read(piece.size)
                data = data.decode("utf-8").encode("latin-1") if piece.text else data
                buffer[filled : filled + len(data)] = data
                filled += len(data)
    except OSError as error:
        raise StorageError(f"cannot read {name} from {info.file}: {error.strerror}") from error
    except ValueError:
        raise CheckpointError(f"{name} in {info.file} is damaged") from None
    if filled != len(buffer):
        raise CheckpointError(f"{info.file} is truncated: it ends before {name} is complete")
