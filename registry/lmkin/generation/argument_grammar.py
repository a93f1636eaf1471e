"""A tool's parameters as a grammar, in each style in which models write arguments.

llguidance compiles JSON. The other styles differ in their objects, arrays and strings, so those are put together here.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from llguidance import regex_to_lark

from lmkin.errors import UsageError
from lmkin.generation.lark import ANY_TEXT, Lark, one_of, quoted, spelled, text_without
from lmkin.generation.schemas import MAX_DEPTH, Schema, listed_values
from lmkin.text.formats import KEY, SLOTS, VALUE, CallFormat

_TYPES = {"string": str, "number": int | float, "integer": int, "boolean": bool, "null": type(None)}
_TYPES |= {"array": list, "object": dict}
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_HOST = r"[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*(\.[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*)*"
_IN_URI = r"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "hostname": _HOST,
    "email": rf"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@{_HOST}",
    "uri": f"[a-z][a-z0-9]*://{_HOST}(:[0-9]{{1,4}})?([/?]{_IN_URI})?(#{_IN_URI})?",
    "ipv4": r"((25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])\.){3}(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])",
}

Member = Callable[[str, Any], str]
"""The grammar of a key with its value, given the key's grammar and the value's schema."""


def first_mark(text: str, controls: frozenset[str]) -> str:
    """The control token or tag with which `text` begins, after any white space."""
    text = text.lstrip()
    tag = re.match(r"<[^<>=\s]+[>=]?|\[/?[A-Z_ ]+\]", text)
    return max((one for one in controls if text.startswith(one)), key=len, default=tag[0] if tag else "")


class Arguments:
    def __init__(self, lark: Lark, schema: Schema, calls: CallFormat, controls: frozenset[str]) -> None:
        self._lark, self._schema, self._calls, self._controls = lark, schema, calls, controls
        self._rules: dict[int, tuple[str, Any]] = {}
        self._waiting: list[tuple[str, Any]] = []
        texts = [calls.call, calls.closing, calls.quote, *calls.arguments.values()]
        marks = {first_mark(text[place:], controls) for text in texts for place in range(len(text))}
        self._marks = sorted(mark for mark in marks if mark and not any(slot in mark for slot in SLOTS))

    def grammar(self) -> str:
        schema, calls = self._schema, self._calls
        if calls.style == "json":
            return self._lark.rule(schema.as_rule({"allOf": [schema.root, {"type": "object"}]}))
        objects = [node for node in self._kinds(schema.root) if node["type"] == "object"]
        if calls.style == "python":
            found = [self._members(node, self._pair("="), ", ") for node in objects]
        elif calls.style == "tagged":
            found = [self._members(node, self._tagged, calls.argument_separator) for node in objects]
        else:
            found = [self._of_one_type(node) for node in objects]
        while self._waiting:
            name, node = self._waiting.pop()
            self._lark.define(name, _any_of(map(self._of_one_type, self._kinds(node))))
        return self._lark.rule(_any_of(found))

    def _value(self, node: Any) -> str:
        node = self._schema.resolved(node)
        if id(node) not in self._rules:
            self._rules[id(node)] = self._lark.rule(), node
            self._waiting.append(self._rules[id(node)])
        return self._rules[id(node)][0]

    def _kinds(self, node: Any, depth: int = 0) -> Iterator[dict[str, Any]]:
        """Alternatives that each have one type, and combine nothing."""
        if (node := self._schema.resolved(node)) is False:
            return
        node = {} if node is True else node
        if key := next((key for key in ("anyOf", "allOf", "oneOf", "$ref") if key in node), None):
            options = [{key: node[key]}] if key == "$ref" else node[key]
            if key == "oneOf" or (key == "allOf" and len(options) > 1) or depth > MAX_DEPTH:
                _refuse(key)
            rest = {name: value for name, value in node.items() if name != key}
            for kind in (kind for option in options for kind in self._kinds(option, depth + 1)):
                shared = (rest.keys() & kind.keys()) - {"type"}
                if shared or (rest.keys() - {"type"} and kind["type"] in ("object", "array") and len(kind) > 1):
                    _refuse(key)
                if kind["type"] in _types(rest) or (kind["type"] == "integer" and "number" in _types(rest)):
                    yield from self._kinds(rest | kind, depth + 1)
            return
        values = listed_values(node)
        for name in _types(node):
            if name not in _TYPES:
                _refuse("type")
            if values is None or any(isinstance(value, _TYPES[name]) for value in values):  # type: ignore[arg-type]
                yield node | {"type": name}

    def _of_one_type(self, node: dict[str, Any]) -> str:
        name, quote, is_python = node["type"], self._calls.quote, self._calls.style == "python"
        comma, values = ", " if is_python else ",", listed_values(node)
        if name in ("object", "array") and values is not None:
            _refuse("enum")
        if name == "object":
            return f'"{{" {self._members(node, self._pair(": " if is_python else ":"), comma, is_python)} "}}"'
        if name == "array":
            return f'"[" {self._items(node, spelled(comma))} "]"'
        if name == "string" and not is_python:
            return f"{spelled(quote)} {self._raw(node, quote)}"
        if name in ("boolean", "null") and is_python:
            options = [None] if name == "null" else [True, False]
            return _any_of(spelled(repr(one)) for one in options if values is None or any(one is v for v in values))
        return self._lark.rule(self._schema.as_rule(node, escapes=False))

    def _pair(self, between: str) -> Member:
        return lambda key, node: f"{key} {spelled(between)} {self._value(node)}"

    def _tagged(self, key: str, node: Any) -> str:
        forms, options = self._calls.arguments, []
        for kind in self._kinds(node):
            before, _, after = forms.get(kind["type"], forms["string"]).partition(VALUE)
            if kind["type"] == "string":
                mark = first_mark(after, self._controls)
                closer = after[: after.index(mark) + len(mark)] if mark else after.partition(KEY)[0]
                value, after = self._raw(kind, closer), after.removeprefix(closer)
            else:
                value = self._lark.rule(self._schema.as_rule(kind))
            options.append(" ".join([_with_key(before, key), value, _with_key(after, key)]))
        return _any_of(options)

    def _members(self, node: Mapping[str, Any], member: Member, comma: str, quotes_keys: bool = False) -> str:
        """In the schema's order. An object that lists its properties gets no others."""
        for key in node.keys() & {"patternProperties", "minProperties", "maxProperties"}:
            _refuse(key)
        others, required, comma = node.get("additionalProperties", True), node.get("required", ()), spelled(comma)
        listed = node.get("properties", {})
        listed = listed | {name: others for name in required if name not in listed}
        if not listed and others is not False:
            one = self._lark.rule(member(f'"\\"" {_ANY_KEY} "\\""' if quotes_keys else _ANY_KEY, others))
            return f"({one} ({comma} {one})*)?"
        first = later = '""'
        for name, value in reversed(listed.items()):
            if value is not False or name in required:
                one = self._lark.rule(member(spelled(quoted(name) if quotes_keys else name), value))
                first = self._lark.rule(f"{one} {later}" + ("" if name in required else f" | {first}"))
                later = self._lark.rule(f"({comma} {one}){'' if name in required else '?'} {later}")
        return first

    def _items(self, node: Mapping[str, Any], comma: str) -> str:
        """A tuple gets as many of its places as it may have, and no more."""
        least, most, item = node.get("minItems", 0), node.get("maxItems"), node.get("items", True)
        if places := item if isinstance(item, list) else node.get("prefixItems"):
            if least > len(places[:most]):
                _refuse("prefixItems")
            return f" {comma} ".join(map(self._value, places[:most]))
        if most is not None and least > most:
            _refuse("minItems")
        if (most == 0 or item is False) and not least:
            return ""
        one, counts = self._value(item), f"{max(least - 1, 0)},{'' if most is None else most - 1}"
        return f"({one} {'' if most == 1 else f'({comma} {one}){{{counts}}}'}){'' if least else '?'}"

    def _raw(self, node: Mapping[str, Any], closer: str) -> str:
        """A string without escapes, and its `closer`."""
        demands, values = [], listed_values(node)
        if values is not None:
            demands.append(one_of(quoted(value) for value in values if isinstance(value, str)))
        if "minLength" in node or "maxLength" in node:
            demands.append(f"/(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})/")
        if "format" in node:
            demands.append(_regex(_FORMATS.get(str(node["format"])) or _refuse("format")))
        if "pattern" in node:
            demands.append(_searched(str(node["pattern"])))
        if demands and values is None:  # A reader may take white space at the ends for the format's own.
            demands.append(r"/(\S((?s:.*)\S)?)?/")
        text = " & ".join([text_without([*self._marks, closer.strip() or closer]), *demands])
        return self._lark.rule(f"({text}) {quoted(closer if demands else closer.lstrip() or closer)}", lazy=True)


def _types(node: Mapping[str, Any]) -> list[str]:
    stated = node.get("type", [name for name in _TYPES if name != "integer"])
    return list(map(str, stated)) if isinstance(stated, list) else [str(stated)]


def _with_key(text: str, key: str) -> str:
    return f" {key} ".join(map(spelled, text.split(KEY)))


def _any_of(options: Any) -> str:
    if not (options := list(options)):
        raise UsageError("The schema cannot be enforced: no value fits the 'type', 'enum' or 'const' of a part.")
    return one_of(options)


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def _searched(pattern: str) -> str:
    """A schema's pattern may match anywhere, and a lexeme's must match the whole."""
    starts, ends = pattern.startswith("^"), re.search(r"(?<!\\)(\\\\)*\$$", pattern) is not None
    inner = _regex(f"(?:{pattern[starts : len(pattern) - ends]})")
    if "|" in pattern and (starts or ends):  # An anchor may hold for one alternative only. Both fit each.
        starts = ends = True
    return f"({'' if starts else ANY_TEXT} {inner} {'' if ends else ANY_TEXT})"


def _refuse(keyword: str) -> NoReturn:
    raise UsageError(f"The schema's {keyword!r} cannot be enforced in the way that this model writes arguments.")
