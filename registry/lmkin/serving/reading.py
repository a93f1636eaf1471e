"""From a request's bytes to its body, in bounded time and memory."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np
from pydantic import ValidationError
from pydantic_core import from_json

from lmkin.serving.protocol import MAX_VALUES, Body, Json, Refusal

_Kind = TypeVar("_Kind", bound=Body)


def parse(kind: type[_Kind], text: bytes) -> _Kind:
    text = text.removeprefix(b"\xef\xbb\xbf")
    if len(text) > kind.max_values and len(starts := _value_starts(text)) > kind.max_values:
        param, cut = None, starts[kind.max_values]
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


def read_arguments(functions: Sequence[Json], param: str) -> None:
    """Parse those of earlier calls in place. They are JSON inside strings, which the body's limits do not look into."""
    texts = [(one, one["arguments"].encode() or b"{}") for one in functions if isinstance(one["arguments"], str)]
    if sum(len(_value_starts(text)) for _, text in texts) > MAX_VALUES:
        raise Refusal(400, f"The arguments of the calls may hold {MAX_VALUES:,} values in all.", param=param)
    for function, text in texts:
        # A streamed call that the model broke off comes back too, and must not end the conversation.
        function["arguments"] = _read_object(text, "The text of a call's arguments", param, may_be_cut=True)


def _read_object(text: bytes, what: str, param: str | None, *, may_be_cut: bool = False) -> Json:
    try:
        given = from_json(text, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        if may_be_cut and str(error).startswith("EOF") and text.startswith(b"{"):
            return dict(from_json(text, allow_partial="trailing-strings"))
        cause = "is nested too deeply" if "recursion" in str(error) else f"is not valid JSON in UTF-8: {error}"
        raise Refusal(400, f"{what} {cause}.", param=param) from None
    if not isinstance(given, dict):
        raise Refusal(400, f"{what} must be a JSON object.", param=param)
    return given


def _value_starts(text: bytes) -> np.ndarray:
    """Counted before parsing, which holds every other thread up, and makes a hundred bytes of three."""
    plain = np.frombuffer(text.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    in_string = np.logical_xor.accumulate(plain == ord('"'))
    return np.flatnonzero(((plain == ord(",")) | (plain == ord("[")) | (plain == ord("{"))) & ~in_string)
