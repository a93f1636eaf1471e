"""Writing a file, a few rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import gguf
import numpy as np

from lmkin.gguf.header import PLAIN_TYPES, byte_count
from lmkin.gguf.metadata import TITLE_KEY

_GGML_NAMES = {dtype: name for name, dtype in PLAIN_TYPES.items()}


@dataclass(frozen=True)
class TensorToWrite:
    """Stands in for an array in `GGUFWriter.write_tensor_data`, which needs only its size and `tofile`."""

    shape: tuple[int, ...]
    kind: str
    """A dtype such as `float16`, or a GGML type such as `Q4_0`."""
    chunks: Callable[[], Iterable[np.ndarray]]

    @property
    def ggml_type(self) -> gguf.GGMLQuantizationType:
        return gguf.GGMLQuantizationType[_GGML_NAMES.get(self.kind, self.kind)]

    @property
    def nbytes(self) -> int:
        return byte_count(self.shape, self.ggml_type)

    def tofile(self, file: IO[bytes]) -> None:
        for chunk in self.chunks():
            file.write(np.ascontiguousarray(chunk).data)


def general_keys(title: str, kind: str) -> dict[str, Any]:
    """`kind` is the GGML type that the file goes by. Of a type with several mixes, files name the middle one."""
    names = (f"MOSTLY_{kind}", f"MOSTLY_{kind}_M", f"MOSTLY_{kind}_MOE", f"ALL_{kind}")
    return {
        "general.file_type": int(
            next(gguf.LlamaFileType[one] for one in names if one in gguf.LlamaFileType.__members__)
        ),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        TITLE_KEY: title,
    }


def write_file(
    path: Path,
    architecture: str,
    keys: Mapping[str, Any],
    tensors: Mapping[str, TensorToWrite],
    advance: Callable[[int], object] = lambda size: None,
) -> None:
    """A key whose value is `None` is left out. `advance` hears the size of each tensor that is written."""
    with _begun(path, architecture, keys, tensors) as writer:
        for tensor in tensors.values():
            writer.write_tensor_data(tensor)  # type: ignore[arg-type]
            advance(tensor.nbytes)


def file_size(scratch: Path, architecture: str, keys: Mapping[str, Any], tensors: Mapping[str, TensorToWrite]) -> int:
    """What `write_file` would write. Only the header is, to the file `scratch`."""
    with _begun(scratch, architecture, keys, tensors) as writer:
        sizes = (scratch.stat().st_size, *(tensor.nbytes for tensor in tensors.values()))
        return sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes)


@contextmanager
def _begun(
    path: Path, architecture: str, keys: Mapping[str, Any], tensors: Mapping[str, TensorToWrite]
) -> Iterator[gguf.GGUFWriter]:
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, tensor.ggml_type)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        yield writer
