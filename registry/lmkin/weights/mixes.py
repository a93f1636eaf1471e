"""Which tensors take more bits in each of llama.cpp's mixes, such as Q4_K_M. The rules are `llama-quantize`'s."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from lmkin.weights.block_formats import HELD_FORMATS, SUPER_BLOCK, BlockFormat, Mix

# What stands in for a type where a row is no whole number of its 256 values.
_IN_BLOCKS_OF_32 = {"q4_k": "sym_int5", "q5_k": "asym_int5", "q6_k": "sym_int8"}


@dataclass(frozen=True)
class Place:
    """Where a layer is in its network."""

    roles: Collection[str] = ()
    block: int = 0
    blocks: int = 1
    shares_values: bool = False
    """At least four heads have the same keys and values, so these cost little."""

    def is_early(self, share: int) -> bool:
        return self.block < self.blocks // share

    @property
    def is_favoured(self) -> bool:
        """The first and the last eighth, and every third block between them."""
        return self.is_early(8) or self.block >= 7 * self.blocks // 8 or (self.block - self.blocks // 8) % 3 == 2


# By role, where it differs from the mix's own type. `qkv` is a layer that has all three.
_WIDER: dict[str, Callable[[Place], dict[str, str | bool]]] = {
    "q2_k": lambda at: dict.fromkeys(("down", "out"), "q3_k") | {"v": "q4_k" if at.shares_values else "q3_k"},
    "q3_k_m": lambda at: {
        "v": "q5_k" if at.block < 2 else "q4_k",
        "down": "q5_k" if at.is_early(16) else "q4_k",
        "out": "q4_k",
        "qkv": "q4_k",
    },
    "q3_k_l": lambda at: {"v": "q5_k", "down": "q5_k", "out": "q5_k", "qkv": "q4_k"},
    "q4_k_s": lambda at: {"v": at.block < 4 and "q5_k", "down": at.is_early(8) and "q5_k"},
    "q4_k_m": lambda at: dict.fromkeys(("v", "down"), at.is_favoured and "q6_k") | {"qkv": "q5_k"},
    "q5_k_m": lambda at: dict.fromkeys(("v", "down"), at.is_favoured and "q6_k") | {"qkv": "q6_k"},
    "iq4_xs": lambda at: {"v": at.shares_values and "q5_k", "down": at.is_early(8) and "q5_k"},
}


def type_in(form: BlockFormat, columns: int, place: Place | None = None) -> BlockFormat:
    """What a matrix of this width takes when `form` is asked for. Without a `place`, the least that any does."""
    if not isinstance(form, Mix):
        return form
    name: str | bool | None = None
    if place and "head" in place.roles:
        name = "q6_k"
    elif place and form.name in _WIDER:
        role = "qkv" if {"q", "v"} <= {*place.roles} else next(iter(place.roles), "")
        name = _WIDER[form.name](place).get(role)
    found = HELD_FORMATS[str(name)] if name else form.base
    return (
        HELD_FORMATS[_IN_BLOCKS_OF_32.get(found.name, "iq4_nl")]
        if columns % SUPER_BLOCK and not found.is_plain
        else found
    )
