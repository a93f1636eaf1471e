"""From what is typed for chat, batch and serve to their functions' keywords."""

import json
import os
from collections.abc import Sequence
from typing import Any

from lmkin.errors import UsageError


def as_keywords(typed: dict[str, Any]) -> dict[str, Any]:
    adapter, *more = typed.get("adapter") or [None]
    if more:
        raise UsageError(
            "Only one --adapter can run at a time. Combine several with `lmkin merge BASE ADAPTER OUT --add OTHER`, "
            "or offer each by name with `lmkin serve`."
        )
    if system := typed.get("system"):
        system = typed_text(system, "--system", typed.get("encoding"))
    pairs = named_values(typed.get("template_options"), "--template-option", "NAME=VALUE")
    variables = {name: _json_or_text(text) for name, text in pairs.items()}
    return typed | {"adapter": adapter, "system": system, "template_options": variables}


def named_values(given: Sequence[str] | None, option: str, form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in given or ():
        name, _, value = text.partition("=")
        if not name.strip() or not value:
            raise UsageError(f"{option} takes {form}, not {text!r}.")
        if pairs.setdefault(name.strip(), value) != value:
            raise UsageError(f"{option} gives {name!r} twice.")
    return pairs


def _json_or_text(text: str) -> Any:
    """As text, "False" would count as true."""
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return typed_text(text, "--template-option")


def typed_text(text: str, source: str, encoding: str | None = None) -> str:
    """Bytes that were not in the terminal's encoding are read as a file's would be."""
    try:
        text.encode()
    except UnicodeEncodeError:
        from lmkin.checkpoints.textfile import decode_text

        return decode_text(os.fsencode(text), source, encoding)
    return text
