"""Where `torch.save` put each tensor, found without torch and without reading the data."""

import errno
import io
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

from lmkin.checkpoints.tensor_info import DTYPES, TensorInfo, is_shape, row_major_strides
from lmkin.checkpoints.unpickling import MAX_PICKLE_BYTES, unpickle
from lmkin.errors import CheckpointError

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
STORAGE_CLASSES = {
    "float64": "DoubleStorage",
    "float32": "FloatStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "complex64": "ComplexFloatStorage",
    "int64": "LongStorage",
    "int32": "IntStorage",
    "int16": "ShortStorage",
    "int8": "CharStorage",
    "uint8": "ByteStorage",
    "bool": "BoolStorage",
}
LOCAL_HEADER = struct.Struct("<4s22xHH")


class _Storage(NamedTuple):
    key: str
    dtype: str


class _View(NamedTuple):
    storage: _Storage
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _view(storage: _Storage, start: int, shape: Any, strides: Any, *_: object) -> _View:
    if not (is_shape([start]) and is_shape(shape) and is_shape(strides) and len(shape) == len(strides)):
        raise ValueError("a tensor has an impossible shape")
    if storage.dtype not in DTYPES:
        raise ValueError("a tensor has no dtype")
    return _View(storage, start, tuple(shape), tuple(strides))


def _typed_view(storage: _Storage, start: int, shape: Any, strides: Any, *rest: Any) -> _View:
    return _view(_Storage(storage.key, rest[2]), start, shape, strides)


_ALLOWED: dict[str, object] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": tuple,
    "torch.storage.UntypedStorage": "uint8",
    "torch._utils._rebuild_tensor": _view,
    "torch._utils._rebuild_tensor_v2": _view,
    "torch._utils._rebuild_tensor_v3": _typed_view,
    "torch._utils._rebuild_parameter": lambda view, *_: view,
    "torch._utils._rebuild_parameter_with_state": lambda view, *_: view,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, state: rebuild(*arguments),
    "torch.Tensor": None,
    **{f"torch.{name}": name for name in DTYPES},
    **{f"{module}.{name}": dtype for dtype, name in STORAGE_CLASSES.items() for module in ("torch", "torch.cuda")},
}


def read_torch_header(path: Path) -> dict[str, TensorInfo]:
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
        file.seek(0)
        state, places = _read_zip(file, path) if is_zip else _read_legacy(file, path)
    if not isinstance(state, dict):
        raise CheckpointError(f"{path} does not hold a dictionary of tensors")

    tensors = {}
    for name, view in _with_quant_states(state):
        if not isinstance(name, str) or not isinstance(view, _View):
            raise CheckpointError(f"{path} does not hold a dictionary of tensors: {name!r} is not a tensor")
        if view.storage.key not in places:
            raise CheckpointError(f"{path} lacks the data of {name}")
        offset, size = places[view.storage.key]
        start = view.start * DTYPES[view.storage.dtype][1]
        dense = zip(view.shape, view.strides, row_major_strides(view.shape), strict=True)
        strides = None if all(length == 1 or have == want for length, have, want in dense) else view.strides
        tensors[name] = info = TensorInfo(view.shape, view.storage.dtype, path, offset + start, strides)
        # Strides of zero would let a few bytes claim any amount of memory.
        if info.nbytes and (start + info.extent > size or info.nbytes > max(size, 2**30)):
            raise CheckpointError(f"{name} in {path} is larger than the data saved for it")
    return tensors


def _with_quant_states(state: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    """bitsandbytes 0.41 kept a layer's scales in nested lists. Their tensors are named by place, as in `.4.1.0`."""

    def tensors_in(name: str, value: Any, depth: int) -> Iterator[tuple[str, _View]]:
        if isinstance(value, _View):
            yield name, value
        elif isinstance(value, list | tuple) and depth:
            for place, item in enumerate(value[:8]):
                yield from tensors_in(f"{name}.{place}", item, depth - 1)

    for name, value in state.items():
        is_quant_state = isinstance(name, str) and name.endswith(".quant_state") and isinstance(value, list)
        yield from tensors_in(name, value, 3) if is_quant_state else [(name, value)]


def _read_zip(file: IO[bytes], path: Path) -> tuple[Any, dict[str, tuple[int, int]]]:
    try:
        with zipfile.ZipFile(file) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            if "data.pkl" not in members or _larger_size(members["data.pkl"]) > MAX_PICKLE_BYTES:
                raise CheckpointError(f"{path} is a zip file, but not a PyTorch checkpoint")
            pickled = archive.read(members["data.pkl"])
            if "byteorder" in members and archive.open(members["byteorder"]).read(8) != b"little":
                raise CheckpointError(f"{path} was saved on a big-endian machine, which is not supported")
        places, starts = {}, sorted(member.header_offset for member in archive.infolist())
        following = dict(pairwise(starts))
        for name, member in members.items():
            if name.startswith("data/"):
                if member.compress_type != zipfile.ZIP_STORED:
                    raise CheckpointError(f"{path} has been compressed; load it with torch and save it again")
                start = _data_start(file, member, following.get(member.header_offset))
                places[name.removeprefix("data/")] = (start, member.file_size)
    except CheckpointError:
        raise
    except Exception as error:  # zipfile has a dozen kinds, one for each decompressor among them.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise CheckpointError(
            f"{path} is truncated or damaged: its zip directory is broken; download it again"
        ) from None
    return unpickle(io.BytesIO(pickled), path, _ALLOWED, lambda key: _Storage(str(key[2]), key[1])), places


def _larger_size(member: zipfile.ZipInfo) -> int:
    return max(member.file_size, member.compress_size)


def _data_start(file: IO[bytes], member: zipfile.ZipInfo, following: int | None) -> int:
    """The data must end where the `following` member starts, but for a checksum and sizes in between."""
    file.seek(member.header_offset)
    signature, name_length, extra_length = LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size))
    start: int = file.tell() + name_length + extra_length
    gap = 0 if following is None else following - start - member.file_size
    if signature != b"PK\x03\x04" or gap not in (0, 12, 16, 20, 24):
        raise zipfile.BadZipFile
    return start


def _read_legacy(file: IO[bytes], path: Path) -> tuple[Any, dict[str, tuple[int, int]]]:
    """The format before torch 1.6: five pickles, then each storage behind its length."""
    sizes: dict[str, int] = {}
    counts: dict[str, int] = {}

    def storage(key: Any) -> _Storage:
        if len(key) > 5 and key[5] is not None:
            raise ValueError("storage views are not supported")
        counts[str(key[2])] = int(key[4])
        sizes[str(key[2])] = int(key[4]) * DTYPES[key[1]][1]
        return _Storage(str(key[2]), key[1])

    if unpickle(file, path, _ALLOWED, storage) != LEGACY_MAGIC:
        raise CheckpointError(f"{path} is not a PyTorch checkpoint")
    _protocol, _machine, state, keys = (unpickle(file, path, _ALLOWED, storage) for _ in range(4))
    if not isinstance(keys, list) or any(str(key) not in sizes for key in keys):
        raise CheckpointError(f"{path} is damaged: its list of storages does not match its tensors")
    places, position = {}, file.tell()
    for key in map(str, keys):
        places[key] = (position + 8, sizes[key])
        position += 8 + sizes[key]
    if position > path.stat().st_size:
        raise CheckpointError(f"{path} is truncated: it ends within its data; download it again")
    for key, (start, _) in places.items():
        file.seek(max(start - 8, 0))
        if int.from_bytes(file.read(8), "little") != counts[key] or position != path.stat().st_size:
            raise CheckpointError(f"{path} is damaged: its data is not as long as it says; download it again")
    return state, places
