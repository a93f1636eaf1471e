"""The block types. Nothing here imports torch or NumPy."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace

from lmkin.errors import CheckpointError, UsageError, from_a_newer_lmkin

BLOCK = 32
SUPER_BLOCK = 256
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
    own_bytes: int = 0
    """The size of a block that is not plain."""
    header_at: int = 0
    order: bytes = field(default=b"", repr=False)
    """As uint32, the input that each column of the blocks stands for. Empty if they are in order."""

    @property
    def is_plain(self) -> bool:
        """Whether a block is a float16 scale, perhaps a minimum, and 32 integers."""
        return not self.own_bytes

    @property
    def sums_inputs(self) -> bool:
        """Whether llama.cpp keeps the sum of each 32 inputs for it, in float16."""
        return self.is_plain and self.has_minimum

    @property
    def in_order(self) -> "BlockFormat":
        return replace(self, order=b"") if self.order else self

    @property
    def zero_point(self) -> int:
        return 0 if self.has_minimum or self.levels or self.bits == 8 else 2 ** (self.bits - 1)

    @property
    def header_bytes(self) -> int:
        return 4 if self.has_minimum else 2

    @property
    def block_bytes(self) -> int:
        return self.own_bytes or self.header_bytes + self.block_size * self.bits // 8

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block_size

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
HELD_FORMATS = FORMATS | {
    entry.name: entry
    for entry in (
        BlockFormat("q2_k", "Q2_K", 2, has_minimum=True, block_size=256, own_bytes=84, header_at=80),
        BlockFormat("q3_k", "Q3_K", 3, has_minimum=False, block_size=256, own_bytes=110, header_at=108),
        BlockFormat("q4_k", "Q4_K", 4, has_minimum=True, block_size=256, own_bytes=144),
        BlockFormat("q5_k", "Q5_K", 5, has_minimum=True, block_size=256, own_bytes=176),
        BlockFormat("q6_k", "Q6_K", 6, has_minimum=False, block_size=256, own_bytes=210, header_at=208),
        BlockFormat("iq4_xs", "IQ4_XS", 4, has_minimum=False, levels=IQ4_LEVELS, block_size=256, own_bytes=136),
        BlockFormat("iq3_s", "IQ3_S", 3, has_minimum=False, block_size=256, own_bytes=110),
        BlockFormat("iq3_xxs", "IQ3_XXS", 3, has_minimum=False, block_size=256, own_bytes=98),
        BlockFormat("iq2_s", "IQ2_S", 2, has_minimum=False, block_size=256, own_bytes=82),
        BlockFormat("iq2_xs", "IQ2_XS", 2, has_minimum=False, block_size=256, own_bytes=74),
        BlockFormat("iq2_xxs", "IQ2_XXS", 2, has_minimum=False, block_size=256, own_bytes=66),
        BlockFormat("mxfp4", "MXFP4", 4, has_minimum=False, own_bytes=17),
    )
}
"""All that the engine holds, as csrc/formats.h lists them."""

# A head that is also the embedding is kept once, for both uses. That is smaller than a 4-bit head beside a 16-bit
# embedding, and closer to the float model.
TIED_FORMAT = FORMATS["sym_int8"]


def blocks_in(values: int) -> int:
    return -(-values // BLOCK)


@dataclass(frozen=True, kw_only=True)
class Mix(BlockFormat):
    """What a whole model can be asked to be, and no tensor is. weights/mixes.py says which take more than `base`."""

    base: BlockFormat


def _mix(name: str, base: str) -> Mix:
    own = asdict(HELD_FORMATS[base])
    own.update(name=name, ggml_name=name.upper())
    return Mix(**own, base=HELD_FORMATS[base])


_MIX_NAMES = ("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "iq4_xs", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k")
MIXES = {name: _mix(name, name if name in HELD_FORMATS else name[:-2]) for name in _MIX_NAMES}
TYPE_NAMES = ", ".join([*FORMATS, *(mix.ggml_name for mix in MIXES.values())])
BEST_PLAIN = FORMATS["iq4_nl"]
DEFAULT_MIX = _mix("iq4_nl", "iq4_nl")
"""A model for which nothing is asked is calibrated to the size of this."""


def block_format(name: str | BlockFormat) -> BlockFormat:
    """The type with this name, or llama.cpp's name, in any letter case. As there, Q4_K stands for Q4_K_M."""
    if isinstance(name, BlockFormat):
        return name
    wanted = str(name).strip().lower().replace("-", "_")
    for entry in (*FORMATS.values(), *MIXES.values()):
        if entry.ggml_name.lower() in (wanted, f"{wanted}_m") or entry.name == wanted:
            return entry
    raise UsageError(f"unknown low-bit type {name!r}; the types are {TYPE_NAMES}")


def saved_format(name: object, folder: object, known: Mapping[str, BlockFormat]) -> BlockFormat:
    """The type that a folder says it was saved in."""
    if not isinstance(name, str):
        raise CheckpointError(f"{folder} names no valid block type: {name!r:.40}")
    if name not in known:
        raise from_a_newer_lmkin(folder, f"the block type {name!r:.40}")
    return known[name]
