"""A decoder's tensors by the part they play, read a few rows at a time from a float or a low-bit folder."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from lmkin.architecture import Architecture, Rotary
from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import CheckpointError
from lmkin.lowbit.block_format import BlockFormat
from lmkin.lowbit.folder import LowBitFolder, is_low_bit
from lmkin.merging.base import open_base
from lmkin.resolve import ResolvedModel

_CHUNK_ELEMENTS = 2**22
_CPU = torch.device("cpu")
Read = Callable[[slice], torch.Tensor]


@dataclass(frozen=True)
class Part:
    """A run of one stored tensor's rows. Rows move only whole, so low-bit blocks are never opened."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    open: Callable[[], Read]
    """Gives the reader of float rows."""
    form: BlockFormat | None = None
    blocks: Read | None = None
    scales: Read | None = None
    """For packed integers, each row's scale."""
    first_row: int = 0
    head_order: tuple[int, ...] | None = None
    """The new order of the rows within each head."""

    def rows(self, start: int, count: int) -> "Part":
        return replace(self, shape=(count, *self.shape[1:]), first_row=self.first_row + start)

    def chunks(self, read: Read) -> Iterator[torch.Tensor]:
        head = len(self.head_order or (0,))
        step = max(1, _CHUNK_ELEMENTS // math.prod(self.shape[1:]) // head) * head
        for start in range(self.first_row, self.first_row + self.shape[0], step):
            chunk = read(slice(start, min(start + step, self.first_row + self.shape[0])))
            if self.head_order is not None:
                chunk = chunk.unflatten(0, (-1, head))[:, list(self.head_order)].flatten(0, 1)
            yield chunk

    def floats(self, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        for chunk in self.chunks(self.open()):
            converted = chunk.to(dtype)
            if not converted.isfinite().all():
                cause = f"values too large for {dtype}" if chunk.isfinite().all() else "NaN or infinity"
                raise CheckpointError(f"{self.name} holds {cause}.")
            yield converted


def joined_shape(parts: list[Part]) -> tuple[int, ...]:
    return (sum(part.shape[0] for part in parts), *parts[0].shape[1:])


class Weights:
    """Checks that the folder holds exactly the tensors that the architecture needs."""

    def __init__(self, resolved: ResolvedModel, architecture: Architecture) -> None:
        self.architecture = architecture
        self.low_bit: BlockFormat | None = None
        self._folder = resolved.folder
        stored = self._low_bit_parts(resolved) if is_low_bit(resolved.config) else self._float_parts(resolved)
        self._stored = {name: part for name, part in stored.items() if not name.endswith(".inv_freq")}
        names, table = architecture.names, (architecture.vocab_size, architecture.hidden_size)
        head_is_stored = f"{names.head}.weight" in self._stored
        self.tied = architecture.tied_head and not head_is_stored and not architecture.normalized_head
        only_head = architecture.tied_head and f"{names.embedding}.weight" not in self._stored
        self.embedding = self._take(f"{names.head if only_head else names.embedding}.weight", table)
        self.head = self.embedding
        if not architecture.tied_head or (head_is_stored and not only_head):
            self.head = self._take(f"{names.head}.weight", table)
        if architecture.normalized_head and self.head.form is None:  # A low-bit head is stored normalised.
            self.head = _normalized(self.head)
        self.final_norm = self._take(f"{names.final_norm}.weight", table[1:])
        self._blocks = [self._block(f"{names.blocks}.{index}") for index in range(architecture.num_layers)]
        if self._stored:
            raise CheckpointError(f"{resolved.folder} has {min(self._stored)}, which its config.json has no place for.")

    def blocks(self, *, interleaved: bool) -> Iterator[dict[str, Part]]:
        """Each block's parts, with the rows of q and k ordered for a runtime that pairs rotary dimensions this way."""
        rotary, order = self.architecture.positions, None
        if isinstance(rotary, Rotary) and rotary.interleaved != interleaved:
            dims = torch.arange(self.architecture.head_dim)
            turned = dims[: rotary.dims].view((2, -1) if interleaved else (-1, 2)).T.flatten()
            order = tuple(torch.cat((turned, dims[rotary.dims :])).tolist())
        for block in self._blocks:
            yield {
                role: replace(part, head_order=order) if role.partition(".")[0] in ("q", "k") else part
                for role, part in block.items()
            }

    def _block(self, prefix: str) -> dict[str, Part]:
        architecture, names, shapes = self.architecture, self.architecture.names, self.architecture.block_shapes()

        def split(paths: tuple[str, ...], sizes: dict[str, int], kind: str) -> dict[str, Part]:
            parts = [self._take(f"{prefix}.{p}.{kind}", shapes[p][: 2 if kind == "weight" else 1]) for p in paths]
            if len(parts) < len(sizes):
                counts = list(sizes.values())
                parts = [parts[0].rows(sum(counts[:place]), count) for place, count in enumerate(counts)]
            return {f"{role}.{kind}": part for role, part in zip(sizes, parts, strict=True)}

        qkv = dict(zip("qkv", architecture.qkv_sizes, strict=True))
        return {
            "attention_norm.weight": self._take(f"{prefix}.{names.attention_norm}.weight", (architecture.hidden_size,)),
            **split(names.qkv, qkv, "weight"),
            **(split(names.qkv, qkv, "bias") if architecture.qkv_bias else {}),
            "out.weight": self._take(f"{prefix}.{names.attention_out}.weight", shapes[names.attention_out]),
            "mlp_norm.weight": self._take(f"{prefix}.{names.mlp_norm}.weight", (architecture.hidden_size,)),
            **split(names.gate_up, dict.fromkeys(("gate", "up"), architecture.mlp_size), "weight"),
            "down.weight": self._take(f"{prefix}.{names.down}.weight", shapes[names.down]),
        }

    def _take(self, name: str, shape: tuple[int, ...]) -> Part:
        part = self._stored.pop(name, None)
        if part is None:
            raise CheckpointError(f"{self._folder} lacks {name}.")
        if part.shape != shape:
            raise CheckpointError(f"{name} in {self._folder} is {list(part.shape)}, not {list(shape)}.")
        return part

    def _float_parts(self, resolved: ResolvedModel) -> dict[str, Part]:
        checkpoint = Checkpoint(resolved.folder)
        parts = {}
        for name, source in open_base(resolved, checkpoint).tensors.items():
            scales = partial(checkpoint.read, f"{name}_scale") if f"{name}_scale" in checkpoint.tensors else None
            parts[name] = Part(name, source.shape, source.dtype, partial(source.open, _CPU), scales=scales)
        return parts

    def _low_bit_parts(self, resolved: ResolvedModel) -> dict[str, Part]:
        folder = LowBitFolder(resolved.folder, resolved.config, self.architecture)
        self.low_bit = folder.form

        def part(name: str) -> Part:
            stored = folder.tensors[name]
            dtype, blocks = ("float16", partial(folder.read, name)) if stored.form else (stored.dtype, None)
            return Part(name, stored.shape, dtype, lambda: partial(folder.floats, name), stored.form, blocks)

        return {name: part(name) for name in folder.tensors}


def _normalized(head: Part) -> Part:
    """In float32, which keeps the rounding for whoever chooses the dtype."""

    def open_normalized() -> Read:
        read = head.open()
        return lambda rows: torch.nn.functional.normalize(read(rows).float())

    return replace(head, dtype="float32", open=open_normalized)
