"""Weight files laid out ahead of their data, so that tensors can be filled in one by one."""

import json
import pickle
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path

from lmkin.checkpoints.checksum import size_and_crc
from lmkin.checkpoints.tensor_info import DTYPES, byte_count
from lmkin.checkpoints.torch_header import LOCAL_HEADER, read_torch_header

Specs = dict[str, tuple[tuple[int, ...], str]]


class Container:
    """Creates the file at `path`; `offsets` then says where each tensor's bytes belong."""

    def __init__(self, path: Path, specs: Specs, metadata: Mapping[str, str]) -> None:
        self.path = path
        self.offsets = self._lay_out(specs, metadata)

    def _lay_out(self, specs: Specs, metadata: Mapping[str, str]) -> dict[str, int]:
        raise NotImplementedError

    def finish(self) -> None:
        """Write whatever depends on the data."""


class SafetensorsContainer(Container):
    def _lay_out(self, specs: Specs, metadata: Mapping[str, str]) -> dict[str, int]:
        header: dict[str, object] = {"__metadata__": dict(metadata)}
        starts, end = {}, 0
        # Wide elements come first, which keeps every tensor aligned.
        for name, (shape, dtype) in sorted(specs.items(), key=lambda item: -DTYPES[item[1][1]][1]):
            starts[name], end = end, end + byte_count(shape, dtype)
            label = "U16" if (dtype, metadata["format"]) == ("bfloat16", "np") else DTYPES[dtype][0]
            header[name] = {"dtype": label, "shape": shape, "data_offsets": [starts[name], end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % 64)
        self.path.write_bytes(len(text).to_bytes(8, "little") + text)
        return {name: 8 + len(text) + start for name, start in starts.items()}


class TorchContainer(Container):
    """torch writes the archive with holes for the data; its checksums are filled in at the end."""

    _DIRECTORY_ENTRY = struct.Struct("<28xHHH12x")

    def _lay_out(self, specs: Specs, metadata: Mapping[str, str]) -> dict[str, int]:
        import torch

        # Memory that is never touched costs nothing.
        hollow = {name: torch.empty(shape, dtype=getattr(torch, dtype)) for name, (shape, dtype) in specs.items()}
        try:
            with torch.serialization.skip_data():
                torch.save(hollow, self.path)
        except RuntimeError as error:
            raise OSError(str(error).splitlines()[0]) from error
        return {name: info.offset for name, info in read_torch_header(self.path).items()}

    def finish(self) -> None:
        with self.path.open("r+b") as file:
            members, checksums = zipfile.ZipFile(file).infolist(), []
            for member in members:
                file.seek(member.header_offset)
                file.seek(sum(LOCAL_HEADER.unpack(file.read(LOCAL_HEADER.size))[1:]), 1)
                checksums.append(size_and_crc(file, member.file_size)[1].to_bytes(4, "little"))
                end = file.tell()
                # Bit 3 says that the checksum follows the data, behind a signature.
                file.seek(end + 4 if member.flag_bits & 8 else member.header_offset + 14)
                file.write(checksums[-1])
            file.seek(end)
            entry = end + file.read(64).index(b"PK\x01\x02")
            for found in checksums:
                file.seek(entry + 16)
                file.write(found)
                file.seek(entry)
                entry += self._DIRECTORY_ENTRY.size + sum(self._DIRECTORY_ENTRY.unpack(file.read(46)))


class PaddleContainer(Container):
    """The pickle that NumPy would write for a dictionary of arrays, in the spelling that all its releases read."""

    def _lay_out(self, specs: Specs, metadata: Mapping[str, str]) -> dict[str, int]:
        import numpy as np

        def literal(value: object) -> bytes:
            return pickle.dumps(value, protocol=3)[2:-1]

        def call(module: str, name: str, arguments: bytes) -> bytes:
            return pickle.GLOBAL + f"{module}\n{name}\n".encode() + arguments + pickle.REDUCE

        blank = pickle.GLOBAL + b"numpy\nndarray\n" + literal((0,)) + literal(b"b") + pickle.TUPLE3
        offsets = {}
        with self.path.open("wb") as file:
            file.write(pickle.PROTO + b"\x04" + pickle.EMPTY_DICT)
            for name, (shape, dtype) in specs.items():
                size = byte_count(shape, dtype)
                file.write(literal(name) + call("numpy.core.multiarray", "_reconstruct", blank) + pickle.MARK)
                file.write(literal(1) + literal(shape) + literal(np.dtype("uint16" if dtype == "bfloat16" else dtype)))
                file.write(pickle.NEWFALSE + pickle.BINBYTES8 + size.to_bytes(8, "little"))
                offsets[name] = file.tell()
                file.seek(size, 1)
                file.write(pickle.TUPLE + pickle.BUILD + pickle.SETITEM)
            file.write(literal("StructuredToParameterName@@") + literal({name: name for name in specs}))
            file.write(pickle.SETITEM + pickle.STOP)
        return offsets


CONTAINERS: dict[str, type[Container]] = {
    "safetensors": SafetensorsContainer,
    "bin": TorchContainer,
    "pdparams": PaddleContainer,
}
