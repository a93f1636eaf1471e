"""What weight files say of where they came from, so that an adapter can be held to its base in any later form."""

from dataclasses import dataclass

from lmkin.checkpoints.fingerprint import fingerprint
from lmkin.checkpoints.reader import Checkpoint
from lmkin.gguf.files import is_gguf_name

_MADE_FROM, _ADAPTERS = "lmkin_made_from", "lmkin_merged_adapters"
_PACKED_DTYPES = ("int8", "uint8", "int32", "float8")


@dataclass(frozen=True)
class Provenance:
    made_from: tuple[str, ...] = ()
    """The fingerprints of the float model that these weights are a copy of, and of the copies in between."""
    adapters: tuple[str, ...] = ()
    """The digests of the adapters that have been merged into them."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Provenance":
        return cls(*(tuple(str(checkpoint.metadata.get(key, "")).split()) for key in (_MADE_FROM, _ADAPTERS)))

    @classmethod
    def of_a_copy(cls, source: Checkpoint, its_fingerprint: str | None = None) -> "Provenance":
        """For a quantised or exported copy. Where another tool did the first rounding, the float model is unknown."""
        known = cls.of(source)
        if is_converted(source) and not known.made_from:
            return known
        return cls((*known.made_from, its_fingerprint or fingerprint(source)), known.adapters)

    @property
    def metadata(self) -> dict[str, str]:
        """For the header of a safetensors or a GGUF file."""
        listed = {_MADE_FROM: self.made_from, _ADAPTERS: self.adapters}
        return {key: " ".join(values) for key, values in listed.items() if values}


def is_converted(checkpoint: Checkpoint) -> bool:
    """Whether it is quantised or laid out anew, so that its fingerprint says nothing of the float model's."""
    packed = (info.dtype.startswith(_PACKED_DTYPES) and len(info.shape) == 2 for info in checkpoint.tensors.values())
    return is_gguf_name(checkpoint.files[0]) or any(packed)
