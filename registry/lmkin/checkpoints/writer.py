"""Writing a sharded checkpoint as its tensors arrive."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Self

from lmkin.checkpoints.containers import CONTAINERS, Container, Specs
from lmkin.checkpoints.jsonfile import write_json
from lmkin.checkpoints.layout import INDEX_SUFFIX
from lmkin.checkpoints.tensor_info import byte_count, dtype_name
from lmkin.errors import UsageError

if TYPE_CHECKING:
    import torch


def parse_size(size: int | str, what: str = "shard size") -> int:
    """Bytes, from a number or from text such as `2GB` or `500 MiB`."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    count = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    if not count:
        raise UsageError(f"the {what} {size!r} is not a positive size such as 2GB or 500MiB")
    return count


class CheckpointWriter:
    """Writes the tensors planned in `tensors`, a mapping from name to `(shape, dtype)`, into `folder`.

    The suffix of `name` picks the format: .safetensors, .bin or .pdparams. Tensors may arrive in any order, and
    from several threads. Leaving the `with` block checks that all of them are complete, and writes the index.
    `write_through` sends data towards the disk at once, which pays when the folder will be synced.
    """

    def __init__(
        self,
        folder: str | Path,
        tensors: "Mapping[str, tuple[tuple[int, ...], torch.dtype | str]]",
        *,
        max_shard_size: int | str = "2GB",
        name: str = "model.safetensors",
        metadata: Mapping[str, str] | None = None,
        write_through: bool = True,
    ) -> None:
        self._write_through = write_through and hasattr(os, "posix_fadvise")
        self._specs: Specs = {key: (tuple(shape), dtype_name(dtype)) for key, (shape, dtype) in tensors.items()}
        self._index = Path(folder, name + INDEX_SUFFIX)
        self._written: dict[str, list[tuple[int, int]]] = {key: [] for key in self._specs}
        self._shard_of: dict[str, Container] = {}
        shards = _split(self._specs, parse_size(max_shard_size))
        stem, suffix = name.rsplit(".", 1)
        self.files: list[Path] = []
        self._shards = []
        for number, specs in enumerate(shards, 1):
            path = Path(folder, name if len(shards) == 1 else f"{stem}-{number:05}-of-{len(shards):05}.{suffix}")
            shard = CONTAINERS[suffix](path, specs, {"format": "pt", **(metadata or {})})
            self.files.append(path)
            self._shards.append(shard)
            self._shard_of |= dict.fromkeys(specs, shard)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            self.close()

    def write(self, name: str, tensor: "torch.Tensor", first_row: int | None = None) -> None:
        """Store a whole tensor or some of its rows, which go at `first_row`, else after those written last."""
        import torch

        shape, dtype = self._specs[name]
        spans = self._written[name]
        if dtype_name(tensor.dtype) != dtype or tensor.ndim != len(shape) or tensor.shape[1:] != shape[1:]:
            raise ValueError(f"{name} was planned as {dtype} {shape}, but got {tensor.dtype} {tuple(tensor.shape)}")
        start = (spans[-1][1] if spans else 0) if first_row is None else first_row * byte_count(shape[1:], dtype)
        if start + tensor.nbytes > byte_count(shape, dtype):
            raise ValueError(f"{name} got more rows than were planned")
        if not tensor.nbytes:
            return
        data = tensor.detach().cpu().contiguous().view(-1).as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        shard = self._shard_of[name]
        with shard.path.open("r+b") as file:
            file.seek(shard.offsets[name] + start)
            file.write(data.numpy().data)
            file.flush()
            if self._write_through:
                # On Linux this starts the write to disk now, so that the final sync finds little left to do.
                os.posix_fadvise(file.fileno(), shard.offsets[name] + start, tensor.nbytes, os.POSIX_FADV_DONTNEED)
        spans.append((start, start + tensor.nbytes))

    def leave_hollow(self) -> None:
        """In place of writing the tensors. The files then tell their sizes and shapes, and take next to no room."""
        for name, spec in self._specs.items():
            self._written[name] = [(0, byte_count(*spec))]
        for shard in self._shards:
            os.truncate(shard.path, max(start + self._written[name][0][1] for name, start in shard.offsets.items()))

    def close(self) -> None:
        for name, spans in self._written.items():
            ends = [0, *(end for _, end in sorted(spans))]
            if [*(start for start, _ in sorted(spans)), byte_count(*self._specs[name])] != ends:
                raise ValueError(f"{name} was not written exactly once")
        for shard in self._shards:
            shard.finish()
        if len(self._shards) > 1:
            total = sum(byte_count(*spec) for spec in self._specs.values())
            weight_map = {name: shard.path.name for name, shard in sorted(self._shard_of.items())}
            write_json(self._index, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _split(specs: Specs, limit: int) -> list[Specs]:
    shards: list[Specs] = [{}]
    used = 0
    for name, spec in specs.items():
        if shards[-1] and used + byte_count(*spec) > limit:
            shards.append({})
            used = 0
        shards[-1][name] = spec
        used += byte_count(*spec)
    return shards
