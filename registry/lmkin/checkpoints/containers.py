"""Weight files laid out ahead of their data, so that tensors can be filled in one by one."""

import json
from collections.abc import Mapping
from pathlib import Path

from lmkin.checkpoints.tensor_info import DTYPES, byte_count

Specs = dict[str, tuple[tuple[int, ...], str]]


class Container:
    """Creates the file at `path`; `offsets` then says where each tensor's bytes belong."""

    def __init__(self, path: Path, specs: Specs, metadata: Mapping[str, str]) -> None:
        self.path = path
        self.offsets = self._lay_out(specs, metadata)

    def _lay_out(self, specs: Specs, metadata: Mapping[str, str]) -> dict[str, int]:
        raise NotImplementedError

    def note(self, name: str, start: int, data: memoryview) -> None:
        """Hear of bytes that were written."""

    def finish(self) -> None:
        """Write whatever depends on the data."""


class SafetensorsContainer(Container):
    def _lay_out(self, specs: Specs, metadata: Mapping[str, str]) -> dict[str, int]:
        header: dict[str, object] = {"__metadata__": dict(metadata)}
        starts, end = {}, 0
        # Wide elements come first, which keeps every tensor aligned.
        for name, (shape, dtype) in sorted(specs.items(), key=lambda item: -DTYPES[item[1][1]][1]):
            starts[name], end = end, end + byte_count(shape, dtype)
            header[name] = {"dtype": DTYPES[dtype][0], "shape": shape, "data_offsets": [starts[name], end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % 64)
        self.path.write_bytes(len(text).to_bytes(8, "little") + text)
        return {name: 8 + len(text) + start for name, start in starts.items()}


CONTAINERS: dict[str, type[Container]] = {"safetensors": SafetensorsContainer}
