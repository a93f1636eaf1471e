"""What the description's frozen dataclasses share."""

import math
from dataclasses import MISSING, field, fields
from typing import Any, TypeVar

from lmkin.errors import CheckpointError

_Value = TypeVar("_Value")


def optional(default: _Value) -> _Value:
    """A field that a `Record` shows only when it is set."""
    return field(default=default, metadata={"optional": True})


class Record:
    """Low-bit folders store a digest of its text, which must stay the same when a field is added as `optional`.

    A subclass is a dataclass with `repr=False`.
    """

    def __repr__(self: Any) -> str:
        shown = (one for one in fields(self) if one.repr and (not one.metadata or _is_changed(self, one)))
        return f"{type(self).__name__}({', '.join(f'{one.name}={getattr(self, one.name)!r}' for one in shown)})"


def changed_fields(record: Any) -> set[str]:
    return {one.name for one in fields(record) if one.default is not MISSING and _is_changed(record, one)}


def check_numbers(**numbers: object) -> None:
    for name, value in numbers.items():
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise CheckpointError(f"config.json gives {value!r} for the {name}, which must be a number from 0 up.")


def _is_changed(record: Any, one: Any) -> bool:
    return bool(getattr(record, one.name) != one.default)
