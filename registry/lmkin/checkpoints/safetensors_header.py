"""The header of a .safetensors file.

The library's own reader maps the file, which counts as resident memory. With `pread` it reads a whole tensor for each
slice of it.
"""

from pathlib import Path

from lmkin.checkpoints.jsonfile import parse_json
from lmkin.checkpoints.tensor_info import DTYPES, TensorInfo, is_shape
from lmkin.errors import CheckpointError

MAX_HEADER_BYTES = 100_000_000
_TORCH_NAMES = {label: name for name, (label, _) in DTYPES.items()}


def read_safetensors_header(path: Path) -> tuple[dict[str, TensorInfo], dict[str, str]]:
    """The tensors, in the order of their data, and the metadata."""
    with path.open("rb") as file:
        prefix = file.read(8)
        length = int.from_bytes(prefix, "little")
        if length > MAX_HEADER_BYTES:
            raise CheckpointError(f"{path} is not a safetensors file")
        raw = file.read(length)
    if len(prefix) < 8 or len(raw) < length:
        raise CheckpointError(f"{path} is truncated: it ends within its header; download it again")
    header = parse_json(raw, f"the header of {path}")
    metadata = header.pop("__metadata__", None)

    tensors = {}
    for name, entry in header.items():
        if not (isinstance(entry, dict) and is_shape(entry.get("shape")) and is_shape(entry.get("data_offsets"))):
            raise CheckpointError(f"{path} has a broken header entry for {name}")
        dtype = _TORCH_NAMES.get(str(entry.get("dtype")))
        if dtype is None:
            raise CheckpointError(f"{name} in {path} has the unsupported dtype {entry.get('dtype')}")
        offsets = entry["data_offsets"]
        if len(offsets) == 2:
            tensors[name] = TensorInfo(tuple(entry["shape"]), dtype, path, 8 + length + offsets[0])
        if len(offsets) != 2 or offsets[1] - offsets[0] != tensors[name].nbytes:
            raise CheckpointError(f"{name} in {path} does not have the size that its shape and dtype call for")

    tensors = dict(sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)))
    end = 8 + length
    for name, info in tensors.items():
        if info.offset != end:
            raise CheckpointError(f"{name} in {path} does not start where the tensor before it ends")
        end += info.nbytes
    if (excess := path.stat().st_size - end) > 0:  # Bytes that came in anywhere have moved all that follows them.
        raise CheckpointError(f"{path} is damaged: it is {excess} bytes longer than its header says; download it again")
    return tensors, metadata if isinstance(metadata, dict) else {}
