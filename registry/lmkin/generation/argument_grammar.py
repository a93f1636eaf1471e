"""A tool's parameters as a grammar, in each style in which models write arguments.

llguidance compiles JSON. The other styles differ in their objects, arrays and strings, so those are put together here.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from llguidance import regex_to_lark

from lmkin.errors import UsageError
from lmkin.generation.lark import ANY_TEXT, Lark, one_of, quoted, spelled, text_without
from lmkin.generation.schemas import MAX_DEPTH, Schema, listed_values
from lmkin.text.formats import ARGUMENTS, KEY, MARKER, NAME, VALUE, CallFormat

_TYPES: dict[str, tuple[type, ...]] = {"string": (str,), "number": (int, float), "integer": (int,), "boolean": (bool,)}
_TYPES |= {"null": (type(None),), "array": (list,), "object": (dict,)}
_MAX_IN_ANY_ORDER = 64
_NUMBER = r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_LITERALS = {"number": _NUMBER, "integer": _NUMBER, "boolean": "([tT]rue|[fF]alse)"}
_LITERALS |= {"array": r"[\[(](?s:.*)", "object": r"\{(?s:.*)"}
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
_BARE_KEY = r"[\w.$@#/-]+( [\w.$@#/-]+)*"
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

Member = Callable[[str | None, Any], str]
"""The grammar of a key with its value, given the key, or `None` for any, and the value's schema."""


def first_mark(text: str, controls: frozenset[str]) -> str:
    """The control token or tag, up to any slot in it, with which `text` begins, after any white space."""
    text = text.lstrip()
    tag = re.split(r'\s*"?⟦', found[0])[0] if (found := MARKER.match(text)) else ""
    return max((one for one in controls if text.startswith(one)), key=len, default=tag if len(tag) > 2 else "")


class Arguments:
    def __init__(self, lark: Lark, schema: Schema, calls: CallFormat, controls: frozenset[str]) -> None:
        self._lark, self._schema, self._calls, self._controls = lark, schema, calls, controls
        self._repeats_keys = any(text.count(KEY) > 1 for text in calls.arguments.values())
        self._rules: dict[int, tuple[str, Any]] = {}
        self._waiting: list[tuple[str, Any]] = []

    def grammar(self) -> str:
        schema, calls = self._schema, self._calls
        is_named_first = calls.call.find(NAME) < calls.call.find(ARGUMENTS)
        if calls.style == "json" and is_named_first and _has_optional_properties(schema.root):
            # In a fixed order, a model that begins with a later one could no longer give an earlier one.
            return f'"{{" {self._members(schema.root, self._in_json, ", ")} "}}"'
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
        self._lark.count(100)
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
            if values is None or any(type(value) in _TYPES[name] for value in values):
                yield node | {"type": name}

    def _of_one_type(self, node: dict[str, Any]) -> str:
        name, quote, is_python = node["type"], self._calls.quote, self._calls.style == "python"
        comma, values = ", " if is_python else ",", listed_values(node)
        if name in ("object", "array") and values is not None:
            _refuse("enum")
        if name == "object":
            return f'"{{" {self._members(node, self._pair(": " if is_python else ":", is_python), comma)} "}}"'
        if name == "array":
            return f'"[" {self._items(node, spelled(comma))} "]"'
        if name == "string" and not is_python:
            return f"{spelled(quote)} {self._raw(node, quote) or _refuse('enum')}"
        as_json = self._lark.rule(self._schema.as_rule(node, escapes=False))
        if name == "string":
            is_free = node.keys().isdisjoint(("const", "enum", "minLength", "maxLength", "pattern", "format"))
            text = r"/([^'\\\n]|\\[\\'nrt])*'/" if is_free else self._raw(node, "'", [r"(?s:.*[\\\n].*)"])
            return f'{as_json} | "\'" {text}' if text else as_json
        return one_of([as_json, *_python_constants(node)])

    def _pair(self, between: str, quotes_keys: bool = False) -> Member:
        def pair(key: str | None, node: Any) -> str:
            keys = [_key(key, r"[\w.-]+" if between == "=" else _BARE_KEY)] if not quotes_keys or key is None else []
            if quotes_keys:
                text = keys[0] if key is None else spelled(quoted(key)[1:-1])
                keys = [
                    f"{quoted(mark)} {text} {quoted(mark)}" for mark in "\"'" if mark == '"' or mark not in str(key)
                ]
            return f"{one_of(keys)} {spelled(between)} {self._value(node)}"

        return pair

    def _in_json(self, key: str | None, node: Any) -> str:
        return f"{spelled(f'{quoted(str(key))}: ')} {self._lark.rule(self._schema.as_rule(node))}"

    def _tagged(self, key: str | None, node: Any) -> str:
        forms, options, kinds = self._calls.arguments, [], list(self._kinds(node))
        # A text that spells a value of another type is read as that, and so would escape that type's limits.
        limited = {kind["type"] for kind in kinds if len(kind) > 1 and forms.get(kind["type"]) == forms["string"]}
        for kind in kinds:
            before, _, after = forms.get(kind["type"], forms["string"]).replace(KEY, key or KEY).partition(VALUE)
            if kind["type"] == "string":
                mark = first_mark(after, self._controls)
                closer = after[: after.index(mark) + len(mark)] if mark else after.partition(KEY)[0]
                if not (value := self._raw(kind, closer, _unlike(limited, kind))):
                    continue
                after = after.removeprefix(closer)
            else:
                value = one_of([self._lark.rule(self._schema.as_rule(kind)), *_python_constants(kind)])
            before, after = (f" {_key(key)} ".join(map(spelled, text.split(KEY))) for text in (before, after))
            options.append(f"{before} {value} {after}")
        return _any_of(options)

    def _members(self, node: Mapping[str, Any], member: Member, comma: str) -> str:
        """In any order, as some templates teach their own. An object that lists its properties gets no others."""
        for key in node.keys() & {"patternProperties", "minProperties", "maxProperties"}:
            _refuse(key)
        others, required, comma = node.get("additionalProperties", True), node.get("required", ()), spelled(comma)
        listed = node.get("properties", {})
        listed = listed | {name: others for name in required if name not in listed}
        if not listed and others is not False and not (member == self._tagged and self._repeats_keys):
            one = self._lark.rule(member(None, others))
            return f"({one} ({comma} {one})*)?"
        if len(listed) > _MAX_IN_ANY_ORDER:
            _refuse("properties", f", for more than {_MAX_IN_ANY_ORDER} in one object")
        needed = [member(name, value) for name, value in listed.items() if name in required]
        optional = [
            member(name, value) for name, value in listed.items() if name not in required and value is not False
        ]
        return self._lark.any_order(needed, optional, comma)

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

    def _raw(self, node: Mapping[str, Any], closer: str, unlike: Sequence[str] = ()) -> str:
        """A string without escapes, and its `closer`. Empty if none of those that it lists can be written so."""
        demands, values, mark = [], listed_values(node), closer.strip() or closer
        if values is not None:
            texts = [value for value in values if isinstance(value, str) and mark not in value]
            if not (texts := [text for text in texts if not any(re.fullmatch(one, text) for one in unlike)]):
                return ""
            demands.append(one_of(map(quoted, texts)))
        if "minLength" in node or "maxLength" in node:
            demands.append(f"/(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})/")
        if "format" in node:
            demands.append(_regex(_FORMATS.get(str(node["format"])) or _refuse("format")))
        if "pattern" in node:
            demands.append(_searched(str(node["pattern"])))
        others = [f"~/{pattern}/" for pattern in unlike]
        if mark in ("'", '"') and not demands:  # As in "it's", it ends the string only where the call goes on.
            text = " & ".join([text_without(f"/{mark}\\s*[,)]/"), *others])
            return self._lark.rule(self._lark.lexeme(f"({text}) {quoted(closer)}"))
        text = " & ".join([text_without(quoted(mark)), *demands, *others])
        return self._lark.rule(f"({text}) {quoted(closer if demands else closer.lstrip() or closer)}", kind="lazy")


def _has_optional_properties(node: Any) -> bool:
    if not isinstance(node, dict) or node.get("additionalProperties") is not False or node.get("type") != "object":
        return False
    listed, is_plain = (
        node.get("properties", {}),
        node.keys() <= {"type", "properties", "required", "additionalProperties"},
    )
    return is_plain and 1 < len(listed) <= _MAX_IN_ANY_ORDER and set(node.get("required", ())) < listed.keys()


def _types(node: Mapping[str, Any]) -> list[str]:
    stated = node.get("type", [name for name in _TYPES if name != "integer"])
    return list(map(str, stated)) if isinstance(stated, list) else [str(stated)]


def _key(name: str | None, spelling: str = _BARE_KEY) -> str:
    if name is not None and not re.fullmatch(spelling, name):
        _refuse("properties", f", which has no spelling for {name!r:.60}")
    return _ANY_KEY if name is None else spelled(name)


def _unlike(types: set[str], string: Mapping[str, Any]) -> list[str]:
    """Patterns for what a string must not be. A free one must not even begin so, or the lexer would keep to it."""
    rest = "(?s:.*)" if string.keys().isdisjoint(("const", "enum", "format", "pattern")) else r"\s*"
    return [rf"\s*{pattern}{rest}" for name, pattern in _LITERALS.items() if name in types]


def _python_constants(node: Mapping[str, Any]) -> list[str]:
    values = listed_values(node) or [None, True, False]
    is_constant = node["type"] in ("null", "boolean")
    return [spelled(repr(value)) for value in values if is_constant and type(value) in _TYPES[node["type"]]]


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


def _refuse(keyword: str, more: str = "") -> NoReturn:
    raise UsageError(f"The schema's {keyword!r} cannot be enforced in the way that this model writes arguments{more}.")
