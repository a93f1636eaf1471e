"""Reading a saved low-bit folder, lmkin's or BigDL's, a tensor at a time. docs/low-bit-format.md describes both."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkin.architecture import Architecture
from lmkin.checkpoints.jsonfile import parse_json
from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import CheckpointError, UsageError
from lmkin.lowbit import bigdl
from lmkin.lowbit.block_format import FORMATS, BlockFormat

if TYPE_CHECKING:
    from torch import Tensor

CONFIG_KEY = "lmkin_low_bit"
FORMAT_VERSION = 1

ShapeOf = Callable[[str], tuple[int, int] | None]


def is_low_bit(config: dict[str, Any]) -> bool:
    return CONFIG_KEY in config or bool(config.get(bigdl.CONFIG_KEY))


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    """Of the values, not of the bytes that hold them."""
    dtype: str
    """As in the file: uint8 for blocks."""
    form: BlockFormat | None = None
    """None for an ordinary tensor."""


class LowBitFolder:
    """Opening checks the version, the types and every packed tensor's size, and reads no data.

    BigDL stores no shapes, so `shapes` must give `[out, in]` for a linear weight's name, or be the architecture.
    """

    def __init__(self, folder: Path, config: dict[str, Any], shapes: ShapeOf | Architecture | None = None) -> None:
        self.folder = folder
        self.form = folder_format(folder, config)
        self._checkpoint = Checkpoint(folder)
        self._spans: dict[str, bigdl.Span] = {}
        self.tensors = {name: StoredTensor(info.shape, info.dtype) for name, info in self._checkpoint.tensors.items()}
        if CONFIG_KEY in config:
            self._read_manifest()
            return
        shape_of = shapes if callable(shapes) else _linear_shapes(shapes).get
        self._spans = bigdl.locate(self._checkpoint, self.form, shape_of)
        for span in self._spans.values():
            self.tensors.pop(span.stored_name, None)
        for name, span in self._spans.items():
            self.tensors[name] = StoredTensor(span.shape, span.dtype, self.form if span.dtype == "uint8" else None)

    def read(self, name: str, rows: slice | None = None) -> "Tensor":
        """A tensor or a run of its rows: GGML blocks `[rows, bytes]` if it has a `form`, else as stored."""
        from lmkin.lowbit.formats import scales_are_finite

        form = self.tensors[name].form
        if name in self._spans:
            data = bigdl.read(self._checkpoint, self._spans[name], self.form, rows)
        else:
            data = self._checkpoint.read(name, rows)
        if form and not scales_are_finite(data, form):
            raise CheckpointError(f"{name} in {self.folder} is damaged: a block's scale is NaN or infinite")
        return data

    def floats(self, name: str, rows: slice | None = None) -> "Tensor":
        """The same with blocks dequantised to float32."""
        from lmkin.lowbit.formats import dequantize

        stored, data = self.tensors[name], self.read(name, rows)
        return dequantize(data, stored.form, stored.shape[1]) if stored.form else data

    def _read_manifest(self) -> None:
        if CONFIG_KEY not in self._checkpoint.metadata:
            raise CheckpointError(
                f"{self.folder}'s config.json says that it is low-bit, but its weight files do not. "
                "Save it again with save_low_bit."
            )
        text = self._checkpoint.metadata[CONFIG_KEY]
        for name, entry in parse_json(text.encode(errors="replace"), f"the metadata in {self.folder}").items():
            match entry:
                case {"type": str(kind), "shape": [int(rows), int(columns)]} if kind in FORMATS and rows > 0 < columns:
                    form = FORMATS[kind]
                case _:
                    raise CheckpointError(f"the metadata in {self.folder} gives {name} no valid type and shape")
            stored, expected = self.tensors.get(name), StoredTensor((rows, form.row_bytes(columns)), "uint8")
            if stored is None:
                raise CheckpointError(f"{self.folder} lacks {name}")
            if stored != expected:
                raise CheckpointError(
                    f"{name} in {self.folder} has the wrong size: it is {stored.dtype} {list(stored.shape)}, but "
                    f"{rows} x {columns} values in {form.name} take uint8 {list(expected.shape)}"
                )
            self.tensors[name] = StoredTensor((rows, columns), "uint8", form)


def folder_format(folder: Path, config: dict[str, Any]) -> BlockFormat:
    """The type that a low-bit folder was saved in, if this release can read the folder."""
    if not is_low_bit(config):
        raise UsageError(
            f"{folder} holds a float model, not a low-bit one. Quantise it with "
            "from_pretrained(..., load_in_4bit=True) or `lmkin quantize`."
        )
    kind = config.get(bigdl.CONFIG_KEY)
    if CONFIG_KEY in config:
        record = config[CONFIG_KEY] if isinstance(config[CONFIG_KEY], dict) else {}
        version, kind = record.get("format_version"), record.get("type")
        if type(version) is not int or version < 1:
            raise CheckpointError(f"{folder}/config.json has no valid format_version under {CONFIG_KEY}")
        if version > FORMAT_VERSION:
            raise CheckpointError(
                f"{folder} has low-bit format version {version}, and this lmkin reads up to version {FORMAT_VERSION}. "
                "Upgrade lmkin."
            )
    if not isinstance(kind, str) or kind not in FORMATS:
        raise CheckpointError(
            f"{folder} was saved as {kind!r}; the types that lmkin reads are {', '.join(FORMATS)}. "
            "Quantise the float model again."
        )
    return FORMATS[kind]


def _linear_shapes(architecture: Architecture | None) -> dict[str, tuple[int, int]]:
    if architecture is None:
        return {}
    names = architecture.names
    return {f"{names.head}.weight": (architecture.vocab_size, architecture.hidden_size)} | {
        f"{names.blocks}.{layer}.{name}.weight": shape
        for layer in range(architecture.num_layers)
        for name, shape in architecture.block_shapes().items()
    }
