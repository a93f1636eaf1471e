"""How a model writes its reply, as plain data. `learning` reads it off the template, and `reply_parts` reads by it.

Every text here is as the template writes it, white space included, with slots for what varies.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

NAME, ID, ARGUMENTS, KEY, VALUE = SLOTS = ("⟦name⟧", "⟦id⟧", "⟦arguments⟧", "⟦key⟧", "⟦value⟧")
"""An id is the model's own name or number for a call, in letters and digits. It means nothing to the reader."""

THINK_TAGS = ("<think>", "</think>")
MARKER = re.compile(r"<[^<>\n]{1,80}>|\[/?[A-Z][A-Z_ ]+\]|◁[^◁▷]+▷")
"""What prose does not hold by chance."""
_UNIT = re.compile(rf"(?s){MARKER.pattern}|⟦\w+⟧|\w+|.")


def units(text: str) -> list[str]:
    """Markers, slots, words and single characters. No piece of a format starts or ends inside one."""
    return _UNIT.findall(text)


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are written as `opening`, then each `call` with `separator` between them, then `closing`."""

    opening: str = ""
    after_text: str | None = None
    """What stands in place of `opening` after some text, if the template writes text before calls."""
    call: str
    """With `NAME`, which may come twice, `ARGUMENTS`, and perhaps `ID`."""
    separator: str | None = None
    """`None` if the template takes one call at a time."""
    closing: str = ""
    style: Literal["json", "python", "quoted", "tagged"] = "json"
    """What `ARGUMENTS` is. `json` is an object. `python` is `a="x", b=1`. `quoted` is `{a:Qx yQ,b:[1]}`, which is JSON
    with bare keys, and with strings that stand unescaped between two of `quote`. `tagged` is a run of `arguments`."""
    quote: str = ""
    arguments: Mapping[str, str] = field(default_factory=dict)
    """For each of JSON Schema's types, one argument with `KEY` and `VALUE`. A string stands unescaped, and any other
    value as JSON. `markup` is for a string that holds markup or several lines."""
    argument_separator: str = ""


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """A reply is any reasoning, then an answer, calls or both, then one of `ends`."""

    reasoning: tuple[str, str] | None = None
    """What opens and what closes it."""
    answers: tuple[tuple[str, str], ...] = (("", ""),)
    """The same for an answer. The first pair is the template's for a final answer, and is often empty."""
    calls: CallFormat | None = None
    variants: tuple[CallFormat, ...] = ()
    """What models with this template also write. These are only read."""
    refusal: str = ""
    """Why there are no `calls`, if they were asked for."""
    ends: tuple[str, ...] = ()
    """Control tokens, or a text if the template has no token for it."""
    controls: frozenset[str] = frozenset()
    """The control tokens in all of the above. Each is one token wherever it stands."""

    @property
    def has_channels(self) -> bool:
        """An answer has a marker of its own, as reasoning has."""
        return bool(MARKER.search(self.answers[0][0]))
