"""Guessing how a template writes calls, by comparing what it writes for different ones. `learning` proves a guess."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from lmkin.hookspecs import ToolCallFormat
from lmkin.text.dialect import Message
from lmkin.text.formats import ARGUMENTS, ID, KEY, MARKER, NAME, VALUE, CallFormat
from lmkin.text.samples import ANSWER, shared_end, shared_start

Written = Callable[[Message], str]
"""What the model would write for a message, after any reasoning and before the token that ends it."""

NAMES, _IDS = ("first_probe", "second_probe"), ("idprobe01", "idprobe02")
_KEY, _OTHER_KEY, _TEXT, _OTHER_TEXT = "keyone", "keytwo", "ValueProbe", "OtherProbe"
_ONE_ARGUMENT = {
    "json": rf'\{{\s*"{_KEY}"\s*:\s*"{_TEXT}"\s*\}}',
    "python": rf"""(?<=\()\s*{_KEY}\s*=\s*(["']){_TEXT}\1\s*(?=\))""",
    "quoted": rf"\{{\s*{_KEY}\s*:\s*(?P<quote>\S+?){_TEXT}(?P=quote)\s*\}}",
}
_VALUES: dict[str, tuple[Any, str]] = {
    "string": (_TEXT, _TEXT),
    "markup": (f"<b>\n{_TEXT}&", f"<b>\n{_TEXT}&"),
    "integer": (73519, "73519"),
    "number": (0.73519, r"0\.73519"),
    "boolean": (True, "[Tt]rue"),
    "null": (None, "null|None"),
    "array": ([73519], r"\[\s*73519\s*\]"),
    "object": ({"inner": 73519}, r"""\{\s*["']inner["']\s*:\s*73519\s*\}"""),
}
_OBJECT = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'
_CALL_TAG = re.compile(r"<\|?(?:tool_call|function_call|python_tag)\|?>|\[TOOL_CALLS\]")


def calling(*arguments: Mapping[str, Any], **fields: Any) -> Message:
    """A reply with one call, or two."""
    calls = [
        {"id": identity, "type": "function", "function": {"name": name, "arguments": given}}
        for name, identity, given in zip(NAMES, _IDS, arguments, strict=False)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


def guesses(written: Written, *, several: bool) -> Iterator[CallFormat]:
    """The likeliest first."""

    def slotted(message: Message) -> str:
        return re.sub("|".join(NAMES), NAME, re.sub("|".join(_IDS), ID, written(message)))

    argument = {_KEY: _TEXT}
    one, said = slotted(calling(argument)), slotted(calling(argument, content=ANSWER))
    two = slotted(calling(argument, argument)) if several else ""
    styles: list[tuple[str, dict[str, Any]]] = [
        (found[0], {"style": style, "quote": found.groupdict().get("quote", "")})
        for style, pattern in _ONE_ARGUMENT.items()
        if (found := re.search(pattern, one))
    ]
    for spelled, fields in (*styles, *_tagged(slotted)):
        if (form := _around(*(text.split(spelled) for text in (one, two, said)))) and NAME in form.call:
            yield replace(form, **fields)


def _around(one: list[str], two: list[str], said: list[str]) -> CallFormat | None:
    """From the texts around the arguments of one call, of two, and of one after some text."""
    if len(one) != 2:
        return None
    (head, tail), between = one, two[1] if len(two) == 3 else None
    said_head = said[0].partition(ANSWER)[2] if len(said) == 2 and ANSWER in said[0] else None
    if between is None:
        before = shared_end(head, said_head) if said_head else head
        after, separator = tail, None
    else:
        said_head = said_head and _numbered(said_head, between)[0]
        head, between = _numbered(head, between)
        after = shared_start(tail, between)
        before = shared_end(head, between[len(after) :])
        separator = between[len(after) : len(between) - len(before)]
    # White space belongs between calls, where the reader takes any.
    before, space = before.lstrip(), before[: len(before) - len(before.lstrip())]
    return CallFormat(
        opening=head[: len(head) - len(before)],
        after_text=said_head.removesuffix(before) if said_head and said_head.endswith(before) else None,
        call=before + ARGUMENTS + after,
        separator=None if separator is None else separator + space,
        closing=tail[len(after) :],
    )


def _numbered(first: str, second: str) -> tuple[str, str]:
    """Both, with a slot where their common end differs only by the number of the call."""
    ours, theirs = (re.findall(r"(?s)\d+|.", text) for text in (first, second))
    for place in range(-1, -min(len(ours), len(theirs)) - 1, -1):
        if ours[place] != theirs[place]:
            if not (ours[place].isdigit() and theirs[place].isdigit()):
                break
            ours[place] = theirs[place] = ID
    return "".join(ours), "".join(theirs)


def _tagged(written: Written) -> Iterator[tuple[str, dict[str, Any]]]:
    """How the sample argument is spelled, and the fields of the format, for each way to cut between two arguments."""
    text = written(calling({_KEY: _TEXT, _OTHER_KEY: _OTHER_TEXT}))
    parts = re.fullmatch(rf"(?s)(.*?){_KEY}(.*?){_TEXT}(.*?){_OTHER_KEY}.*?{_OTHER_TEXT}(.*)", text)
    if parts is None:
        return
    # A marker may hold the key, so units are compared with the key still in them.
    head, _, middle = text.partition(_TEXT)
    between, _, tail = middle.replace(_OTHER_KEY, _KEY).partition(_OTHER_TEXT)
    closer = (
        shared_start(tail, between[: len(parts[3]) + len(_KEY)]) if _KEY in parts[3] else shared_start(tail, parts[3])
    )
    opener = shared_end(head, between)
    cuts = [(shared_end(head, between[len(closer) :]), closer), (opener, shared_start(tail, between[: -len(opener)]))]
    for opener, closer in dict.fromkeys(cuts):
        if _KEY not in opener:
            continue
        outside = rf"(?s){re.escape(head[: -len(opener)])}(.*){{}}(.*){re.escape(tail[len(closer) :])}".split("{}")
        arguments = {}
        for kind, (value, spelling) in _VALUES.items():
            if found := re.fullmatch(f"(?:{spelling})".join(outside), written(calling({_KEY: value}))):
                arguments[kind] = (found[1] + VALUE + found[2]).replace(_KEY, KEY)
        separator = between[len(closer) : -len(opener)]
        yield opener + _TEXT + closer, {"style": "tagged", "arguments": arguments, "argument_separator": separator}


def as_call_format(stated: ToolCallFormat) -> CallFormat:
    body = {
        "json": _OBJECT,
        "name_then_json": f"{NAME}\n{ARGUMENTS}",
        "name_then_python": f"{NAME}\n```python\ntool_call({ARGUMENTS})\n```",
    }[stated.syntax] + stated.end
    form = CallFormat(call=body, style="python" if stated.syntax == "name_then_python" else "json")
    if stated.opens_reply or not stated.start:
        return replace(form, after_text=stated.start or None, separator=stated.start)
    return replace(form, call=stated.start + body, after_text="", separator="")


def variants(form: CallFormat, template: str, after_reasoning: str) -> list[CallFormat]:
    """Where models are known to write other than their template does."""
    if f"to=functions.{NAME}<|channel|>" in form.opening + form.call:
        # The recipient may stand before or after the channel, and the content type is optional.
        recipient = f" to=functions.{NAME}"
        heads = [h for c in ("<|channel|>commentary", "<|channel|>analysis") for h in (c + recipient, recipient + c)]
        calls = [
            f"{head}{kind}<|message|>{ARGUMENTS}" for head in heads for kind in (" <|constrain|>json", " json", "")
        ]
        return [CallFormat(call=call, after_text=after_reasoning, separator=after_reasoning) for call in calls]
    if form.style != "json" or MARKER.search(form.opening + form.call):
        return []
    # The history has bare JSON, but the template knows a tag for calls.
    closers = {tag: tag.replace("<", "</", 1) for tag in _CALL_TAG.findall(template)}
    ends = {tag: closer if closer != tag and closer in template else "" for tag, closer in closers.items()}
    return [as_call_format(ToolCallFormat(start=tag, end=end)) for tag, end in ends.items()]
