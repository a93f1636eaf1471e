"""Arguments that each stand between markers of their own. Only the tool's schema tells the text `42` from a number."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import regex

from lmkin.text.formats import KEY, VALUE, CallFormat
from lmkin.text.literals import Literals, Write, escaped, member_start, parse_literal
from lmkin.text.scanning import END, SPACE, Mismatch, Reading, Scanner, loosely

_KEY = rf"""(?P<key>(?!/)[^\n<>"'=,(){{}}{END}]+?)"""
_TYPES: dict[type, str] = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_TYPES |= {dict: "object", type(None): "null"}
_TEXTS = {"string", "markup"}


class TaggedArguments:
    def __init__(self, form: CallFormat, after_last: str) -> None:
        """`after_last` is a pattern for what follows a call's last argument."""
        self._kinds: dict[str, tuple[str, set[str]]] = {}
        for kind, argument in form.arguments.items():
            before, _, after = argument.partition(VALUE)
            self._kinds.setdefault(before, (after, set()))[1].add(kind)
        self._heads = [SPACE + loosely(before, {KEY: _KEY}) for before in self._kinds]
        self._later_heads = [SPACE + loosely(form.argument_separator) + head for head in self._heads]
        self._follows = "|".join([*self._later_heads, SPACE + after_last, SPACE + END])

    def read(self, scan: Scanner, write: Write, schema: Any) -> Reading[None]:
        """As an object without its closing brace."""
        write("{")
        count = 0
        while found := (yield from scan.peek(*(self._later_heads if count else self._heads))):
            before, (after, kinds) = list(self._kinds.items())[found[0]]
            key, scan.at = found[1]["key"], found[1].end()
            write(member_start(key, count))
            count += 1
            if kinds.isdisjoint(_TEXTS) and not after.strip():
                yield from Literals(scan, python=True).value(write, 1)
                continue
            yield from scan.take_optional(before[len(before.rstrip()) :])
            # Some formats say the type themselves.
            types = {"string"} if kinds <= _TEXTS else set(_types_of(key, schema)) if kinds & _TEXTS else kinds
            yield from self._value(scan, write, after.replace(KEY, key), types)

    def _value(self, scan: Scanner, write: Write, after: str, types: set[str]) -> Reading[None]:
        space = after[: len(after) - len(after.lstrip())]
        closer = f"(?:{regex.escape(space)})?{loosely(after)}"
        is_text, start = types == {"string"}, scan.at
        write('"' * is_text)

        def passed(first: int, end: int) -> None:
            write(escaped(scan.text[first:end]) * is_text)

        # The closer may also stand inside the value. It ends the value only where the call goes on after it.
        if not (yield from scan.until([f"{closer}(?:{self._follows})"], passed)):
            raise Mismatch
        write('"' if is_text else _typed(scan.text[start : scan.at], types))
        yield from scan.expect(closer)


def _typed(text: str, types: set[str]) -> str:
    """The JSON of a value. A text that is none of `types` stays a string, for the tool to find fault with."""
    value = parse_literal(text, python="'" in text and not _is_json(text))
    kind = _TYPES[type(json.loads(value))] if value else "string"
    fits = "string" not in types or kind in types or (kind == "integer" and "number" in types)
    return value if value and fits and kind != "string" else f'"{escaped(text)}"'


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _types_of(key: str, root: Any) -> Iterator[str]:
    for schema in _alternatives(root, root):
        properties = schema.get("properties")
        listed = properties.get(key) if isinstance(properties, Mapping) else None
        for own in _alternatives(listed or schema.get("additionalProperties"), root):
            stated = own.get("type") if isinstance(own.get("type"), list) else [own.get("type")]
            yield from (kind for kind in stated or () if isinstance(kind, str))
            values = own["enum"] if isinstance(own.get("enum"), list) else [own["const"]] if "const" in own else []
            yield from (_TYPES.get(type(value), "string") for value in values)
            yield from ["null"] * bool(own.get("nullable"))


def _alternatives(schema: Any, root: Any) -> Iterator[Mapping[str, Any]]:
    """A schema, and all that it combines or refers to."""
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(one := waiting.pop(), Mapping) or id(one) in seen:
            continue
        seen.add(id(one))
        yield one
        waiting += [part for key in ("anyOf", "oneOf", "allOf") if isinstance(one.get(key), list) for part in one[key]]
        if isinstance(path := one.get("$ref"), str):
            target = root
            for step in path.split("/")[1:]:
                target = target.get(step) if isinstance(target, Mapping) else None
            waiting.append(target)
