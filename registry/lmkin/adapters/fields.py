"""Checked access to the fields of an adapter's JSON config."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from lmkin.checkpoints.jsonfile import read_json
from lmkin.errors import CheckpointError, UsageError


class Fields:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.fields = read_json(path)

    def refuse(self, refused: Mapping[str, str], known: Collection[str]) -> None:
        """Raise for a field that is set and is either in `refused`, with its reason, or not `known`."""
        for key, value in self.fields.items():
            if key not in known and value not in (None, False, "", [], {}):
                reason = refused.get(key, "this lmkin does not know what it does; a newer one may")
                raise UsageError(f"{self.path} sets {key}, which cannot be merged: {reason}")

    def get(self, key: str, valid: Callable[[Any], object], wanted: str, default: Any = None) -> Any:
        value = self.fields.get(key)
        if value is None:
            return default
        if not valid(value):
            raise CheckpointError(f"{self.path}: {key} must be {wanted}, not {value!r:.80}")
        return value

    def flag(self, key: str) -> bool:
        return bool(self.get(key, lambda value: value in (True, False), "true or false"))

    def patterns(self, key: str) -> Any:
        """One name or regular expression, a list of them, or `None`."""
        return self.get(key, lambda value: isinstance(value, str) or is_list_of(value, str), "a string or a list")

    def compile(self, key: str, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise CheckpointError(f"{self.path}: {key} holds a broken regular expression: {error}") from None


def is_count(value: object) -> bool:
    return type(value) is int and 0 < value < 2**31


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30 and math.isfinite(value)


def is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)
