"""The block types. Nothing here imports torch or NumPy."""

from dataclasses import dataclass

from lmkin.errors import CheckpointError, UsageError

BLOCK = 32
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class BlockFormat:
    """A weight is `scale * (integer - zero_point)`, `scale * integer + minimum` or `scale * levels[integer]`."""

    name: str
    ggml_name: str
    bits: int
    has_minimum: bool
    levels: tuple[int, ...] = ()
    """What each stored integer stands for, where the steps are uneven."""
    block_size: int = BLOCK
    """How many values a block holds."""

    @property
    def zero_point(self) -> int:
        return 0 if self.has_minimum or self.levels or self.bits == 8 else 2 ** (self.bits - 1)

    @property
    def header_bytes(self) -> int:
        return 4 if self.has_minimum else 2

    @property
    def block_bytes(self) -> int:
        return self.header_bytes + self.block_size * self.bits // 8

    @property
    def code(self) -> tuple[int, bool, bool]:
        """What the kernels know it by."""
        return self.bits, self.has_minimum, bool(self.levels)

    def row_bytes(self, columns: int) -> int:
        return -(-columns // self.block_size) * self.block_bytes


FORMATS = {
    entry.name: entry
    for entry in (
        BlockFormat("sym_int4", "Q4_0", 4, has_minimum=False),
        BlockFormat("asym_int4", "Q4_1", 4, has_minimum=True),
        BlockFormat("sym_int5", "Q5_0", 5, has_minimum=False),
        BlockFormat("asym_int5", "Q5_1", 5, has_minimum=True),
        BlockFormat("sym_int8", "Q8_0", 8, has_minimum=False),
        BlockFormat("iq4_nl", "IQ4_NL", 4, has_minimum=False, levels=IQ4_LEVELS),
    )
}


# A head that is also the embedding is kept once, for both uses. That is smaller than a 4-bit head beside a 16-bit
# embedding, and closer to the float model.
TIED_FORMAT = FORMATS["sym_int8"]


def blocks_in(values: int) -> int:
    return -(-values // BLOCK)


def block_format(name: str | BlockFormat) -> BlockFormat:
    """The type with this name, or this GGML name, in any letter case."""
    if isinstance(name, BlockFormat):
        return name
    wanted = str(name).strip().lower().replace("-", "_")
    for entry in FORMATS.values():
        if wanted in (entry.name, entry.ggml_name.lower()):
            return entry
    raise UsageError(f"unknown low-bit type {name!r}; the types are {', '.join(FORMATS)}")


def saved_format(name: object, folder: object) -> BlockFormat:
    """The type that a folder says it was saved in."""
    if not isinstance(name, str) or name not in FORMATS:
        raise CheckpointError(
            f"{folder} was saved as {name!r}; the types that lmkin reads are {', '.join(FORMATS)}. "
            "Quantise the float model again."
        )
    return FORMATS[name]
