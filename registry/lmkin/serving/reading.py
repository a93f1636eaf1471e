"""From a request's bytes to its body, in bounded time and memory."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError
from pydantic_core import from_json

from lmkin.serving.protocol import MAX_VALUES, Body, Refusal

_Kind = TypeVar("_Kind", bound=Body)


def parse(kind: type[_Kind], text: bytes) -> _Kind:
    text = text.removeprefix(b"\xef\xbb\xbf")
    if cut := _where_too_many(text, kind.max_values):
        param = None
        with suppress(ValueError, AttributeError, IndexError):
            param = [*from_json(text[:cut], allow_partial=True).keys()][-1][:60]
        message = f"{param or 'The body'} is too long: a request may hold {kind.max_values:,} values in all."
        raise Refusal(400, message, param=param)
    given = _read_object(text, "The body", None)
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        fault = error.errors(include_url=False, include_input=False)[0]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in fault["loc"]).lstrip(".")
    param = str(fault["loc"][0])[:60] if fault["loc"] else None
    if fault["type"] == "extra_forbidden":
        raise Refusal(400, f"The parameter {path} is not supported.", param=param, code="unsupported_parameter")
    if fault["type"] == "missing":
        raise Refusal(400, f"The parameter {path} is missing.", param=param, code="missing_required_parameter")
    cause = "it must be an object" if fault["type"] == "model_type" else fault["msg"].removeprefix("Value error, ")
    raise Refusal(400, f"{path or 'The body'} cannot be honoured: {cause[0].lower()}{cause[1:]}.", param=param)


def check_arguments(arguments: Sequence[Any], param: str) -> None:
    """Those of earlier calls may be JSON inside strings, which the body's own limits do not look into."""
    texts = [one.encode() for one in arguments if isinstance(one, str) and one]
    if _where_too_many(b",".join(texts), MAX_VALUES):
        raise Refusal(400, f"The arguments of the calls may hold {MAX_VALUES:,} values in all.", param=param)
    for text in texts:
        _read_object(text, "The text of a call's arguments", param)


def _read_object(text: bytes, what: str, param: str | None) -> dict[str, Any]:
    try:
        given = from_json(text, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        cause = "is nested too deeply" if "recursion" in str(error) else f"is not valid JSON in UTF-8: {error}"
        raise Refusal(400, f"{what} {cause}.", param=param) from None
    if not isinstance(given, dict):
        raise Refusal(400, f"{what} must be a JSON object.", param=param)
    return given


def _where_too_many(text: bytes, limit: int) -> int | None:
    """Counted before parsing, which holds every other thread up, and makes a hundred bytes of three."""
    if len(text) <= limit:
        return None
    plain = np.frombuffer(text.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    in_string = np.logical_xor.accumulate(plain == ord('"'))
    starts = np.flatnonzero(((plain == ord(",")) | (plain == ord("[")) | (plain == ord("{"))) & ~in_string)
    return int(starts[limit]) if len(starts) > limit else None
