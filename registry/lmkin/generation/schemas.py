"""A JSON schema as llguidance should enforce it, or the keyword that it cannot.

The schema is only ever narrowed, so what fits the result fits the original, also after a JSON parser has read it.
"""

import json
import math
from collections.abc import Iterator, Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from itertools import combinations
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import unquote

from lmkin.checkpoints.jsonfile import parse_json, read_json
from lmkin.errors import UsageError

MAX_CHARACTERS = 2**19
MAX_DEPTH = 32
MAX_MEMBERS = 1000
"""Of an object's properties, of alternatives, and of the definitions that are referred to."""
MAX_PROPERTIES = 5000
MAX_ITEMS = 10_000
_MAX_MULTIPLIED = 100_000
_DIGITS = 15

_ONE = ("items", "additionalItems", "additionalProperties")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_MAPS = ("properties", "patternProperties")
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
"""Each with the direction in which it narrows."""
_PLAIN = ("type", "const", "enum", "required", "pattern", "format", "multipleOf", *_COUNTS, *_BOUNDS)
_COMBINING = ("anyOf", "oneOf", "allOf", "$ref", "const", "enum")
_OF_OBJECTS = (*_MAPS, "additionalProperties", "required", "minProperties", "maxProperties")
_KEYWORDS = {*_ONE, *_LISTS, *_MAPS, *_PLAIN, "$ref"}
# What cannot be enforced, each with the values at which it asks for nothing.
_REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("not", "if", "contains", "$dynamicRef", "$recursiveRef"), ()),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
    "propertyNames": (True, {}, {"type": "string"}),
    "uniqueItems": (False,),
}
_FORMATS_OF_ANY_TEXT = ("password", "path", "binary")
# llguidance's own formats let in the year 0, every 29 February and leap seconds, which parsers refuse.
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_DATE = f"([1-9][0-9]{{3}}-(02-([01].|2[0-8])|(0[13-9]|1.)-..)|({_LEAP_YEAR})-02-29)"
_REAL_TIMES = {"date": f"^{_DATE}$", "date-time": f"^{_DATE}T..:..:[0-5]", "time": "^..:..:[0-5]"}
_UUIDS = {f"uuid{version}": f"^.{{14}}{version}...-[89ab]" for version in range(1, 9)}
"""pydantic's formats."""


def read_schema(given: Any) -> Mapping[str, Any] | None:
    """From a mapping, a pydantic model, a JSON file or JSON text. It may be wrapped as for OpenAI's API."""
    if given is None:
        return None
    if hasattr(given, "model_json_schema"):
        return dict(given.model_json_schema())
    if isinstance(given, str) and given.lstrip().startswith("{"):
        given = parse_json(given.encode(errors="replace"), "The schema")
    elif isinstance(given, str | Path):
        given = read_json(Path(given).expanduser())
    if not isinstance(given, Mapping):
        raise UsageError(f"json_schema takes a dict, a pydantic model or a JSON file, not {given!r:.60}.")
    for wrapper in ("response_format", "json_schema", "schema"):
        given = given[wrapper] if isinstance(given.get(wrapper), Mapping) else given
    if given and _KEYWORDS.isdisjoint(given) and _REFUSED.keys().isdisjoint(given):
        raise UsageError(
            "The schema has no keyword of JSON Schema, so anything would fit it. A schema looks like "
            '{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}.'
        )
    Schema(given)
    return given


class Schema:
    """Raises `UsageError` for one that cannot be enforced, though llguidance may find more."""

    def __init__(self, original: Any) -> None:
        self._original, self._places = original, {"#": 0}
        self._nodes: list[dict[str, Any]] = []
        self._definitions: list[Any] = []
        self._weights: dict[int, tuple[int, int]] = {}
        check_size(original)
        while len(self._definitions) < len(self._places):
            place = list(self._places)[len(self._definitions)]
            self._definitions.append(self._narrowed(self._at(place), place, 0, False))
        if sum(len(node.get("properties", ())) for node in self._nodes) > MAX_PROPERTIES:
            _refuse("properties", "#", f"there are more than {MAX_PROPERTIES:,} in all")
        for node in self._nodes:
            if "oneOf" in node and "anyOf" not in node and self._are_tagged(node["oneOf"]):
                node["anyOf"] = node.pop("oneOf")
        if sum(self._weight(one, 0)[0] for one in self._definitions) > _MAX_MULTIPLIED:
            _refuse("allOf", "#", f"with anyOf and $ref, it multiplies out to over {_MAX_MULTIPLIED:,} parts")
        if not any(map(_joins_objects, self._nodes)):
            for node in filter(_lists_all_it_needs, self._nodes):
                node.setdefault("type", "object")
                node.setdefault("additionalProperties", False)
        self._takes_other_keys = any(map(_takes_other_keys, self._nodes))
        self.root = self.resolved(self._definitions[0])

    def resolved(self, node: Any) -> Any:
        """What a part refers to, if that is all that it does."""
        for _ in range(len(self._definitions) + 1):
            if not isinstance(node, dict) or node.keys() != {"$ref"}:
                return node
            node = self._target(node)
        return _refuse("$ref", "#", "it leads only to itself")

    def as_rule(self, node: Any, *, escapes: bool = True) -> str:
        """The root or a part, in llguidance's Lark. Its white space is fixed, so that most of its frame is forced."""
        options: dict[str, Any] = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
        options["json_allow_general_unicode_escapes"] = True
        if self._takes_other_keys or not escapes:  # A key in escapes could repeat a listed one, and need not fit.
            options["json_allowed_escapes"] = 'nrbtf\\"'
        whole = {"allOf": [node], "x-guidance": options}
        if '"$ref"' in json.dumps(node):
            whole["$defs"] = dict(enumerate(self._definitions))
        return f"%json {json.dumps(whole)}"

    def _at(self, pointer: str) -> Any:
        node = self._original
        try:
            for step in unquote(pointer).split("/")[1:]:
                node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            _refuse("$ref", pointer, "the schema has no such part")
        return node

    def _target(self, node: Mapping[str, Any]) -> Any:
        return self._definitions[int(node["$ref"].rpartition("/")[2])]

    def _narrowed(self, given: Any, place: str, depth: int, has_own_base: bool) -> Any:
        if isinstance(given, bool):
            return given
        if not isinstance(given, Mapping):
            raise UsageError(f"The schema at {place} must be an object, not {given!r:.40}.")
        has_own_base |= place != "#" and not str(given.get("$id", "#")).startswith("#")
        node: dict[str, Any] = {}
        for key, value in given.items():
            if key in _REFUSED and value not in _REFUSED[key]:
                _refuse(key, place, "take it out, and check for it in the reply")
            if key not in _KEYWORDS:
                continue
            if key in _PLAIN:
                node[key] = value
            elif key == "$ref":
                node[key] = self._reference(value, place, has_own_base)
            elif depth >= MAX_DEPTH:
                _refuse(key, place, f"the schema is nested more than {MAX_DEPTH} levels deep")
            elif key in _ONE and not (key == "items" and isinstance(value, list)):
                node[key] = self._narrowed(value, f"{place}/{key}", depth + 1, has_own_base)
            elif not isinstance(value, Mapping if key in _MAPS else list | tuple) or len(value) > MAX_MEMBERS:
                _refuse(key, place, f"it must be {'an object' if key in _MAPS else 'a list'} of up to {MAX_MEMBERS:,}")
            else:
                members = value.items() if isinstance(value, Mapping) else enumerate(value)
                parts = {n: self._narrowed(one, f"{place}/{key}/{n}", depth + 1, has_own_base) for n, one in members}
                node[key] = parts if key in _MAPS else list(parts.values())
        _narrow_counts(node, place)
        _narrow_numbers(node, place)
        _narrow_format(node)
        self._nodes.append(node)
        return node

    def _reference(self, pointer: Any, place: str, has_own_base: bool) -> str:
        if has_own_base or not isinstance(pointer, str) or pointer.partition("/")[0] != "#":
            _refuse("$ref", place, "only a path within the schema is followed, such as #/$defs/Name")
        if self._places.setdefault(pointer, len(self._places)) > MAX_MEMBERS:
            _refuse("$ref", place, f"at most {MAX_MEMBERS:,} parts may be referred to")
        return f"#/$defs/{self._places[pointer]}"

    def _are_tagged(self, options: list[Any]) -> bool:
        """Whether a field tells the objects apart. llguidance proves that too, but does not look behind a $ref."""

        def tags(option: Any) -> dict[str, list[Any]]:
            if not isinstance(option := self.resolved(option), dict) or option.get("type") != "object":
                return {}
            fields = {name: self.resolved(one) for name, one in option.get("properties", {}).items()}
            listed = {name: listed_values(one) for name, one in fields.items() if name in option.get("required", ())}
            return {name: values for name, values in listed.items() if values and len(values) <= 16}

        tagged = list(map(tags, options))
        return len(tagged) <= 128 and all(
            any(not any(value in other[name] for value in one[name]) for name in one.keys() & other.keys())
            for one, other in combinations(tagged, 2)
        )

    def _weight(self, node: Any, depth: int) -> tuple[int, int]:
        """How many parts llguidance makes of it, and in how many alternatives. It multiplies out what is combined."""
        if not isinstance(node, dict):
            return 1, 1
        if id(node) not in self._weights:
            if depth > 4 * MAX_DEPTH:
                _refuse("$ref", "#", "one that stands beside other keywords must not lead in a circle, or this far")
            own = [part for key in (*_ONE, *_MAPS, "prefixItems") for part in _parts(node, key)]
            factors = [(1 + sum(self._weight(part, depth + 1)[0] for part in own), 1)]
            is_joined = sum(key in node for key in _COMBINING) + len(node.get("allOf", ())[1:]) > 1
            is_joined |= not set(_COMBINING).issuperset(node)

            def joined(part: Any) -> tuple[int, int]:
                return self._weight(self.resolved(part) if is_joined else part, depth + 1)

            factors += map(joined, node.get("allOf", ()))
            factors += [joined(self._target(node))] if is_joined and "$ref" in node else []
            for options in filter(None, (node.get("anyOf"), node.get("oneOf"))):
                sizes, ways = zip(*map(joined, options), strict=True)
                factors.append((sum(sizes), sum(ways)))
            count = min(math.prod(ways for _, ways in factors), _MAX_MULTIPLIED**2)
            self._weights[id(node)] = sum(size * max(1, count // ways) for size, ways in factors), count
        return self._weights[id(node)]


def check_size(value: Any) -> None:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"The schema is not JSON: {error!s:.100}.") from None
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"The schema has {len(text):,} characters, and at most {MAX_CHARACTERS:,} are taken.")


def listed_values(node: Any) -> list[Any] | None:
    """All that a part allows, if it lists that."""
    if not isinstance(node, dict):
        return None
    return [node["const"]] if "const" in node else node.get("enum")


def _refuse(keyword: str, place: str, reason: str) -> NoReturn:
    raise UsageError(f"The schema's {keyword!r} at {place:.200} cannot be enforced: {reason}.")


def _parts(node: Mapping[str, Any], key: str) -> list[Any]:
    value = node.get(key, [])
    return list(value.values()) if key in _MAPS and value else value if isinstance(value, list) else [value]


def _narrow_counts(node: dict[str, Any], place: str) -> None:
    for key, kind in (("required", str), ("enum", object)):
        values = node.get(key, [])
        if not isinstance(values, list | tuple) or not all(isinstance(one, kind) for one in values):
            _refuse(key, place, f"it must be a list{' of names' if kind is str else ''}")
    if node.get("enum") == []:
        _refuse("enum", place, "it is empty, so nothing fits it")
    if len(node.get("required", ())) > MAX_MEMBERS:
        _refuse("required", place, f"it may name up to {MAX_MEMBERS:,}")
    for key in node.keys() & _COUNTS:
        if type(node[key]) not in (int, float) or node[key] < 0 or node[key] % 1:
            _refuse(key, place, "it must be a whole number from 0 up")
        most = 2**24 if key.endswith("Length") else MAX_ITEMS
        if key.startswith("min") and node[key] > most:
            _refuse(key, place, f"it may be up to {most:,}")
        node[key] = min(int(node[key]), most)
    if node.get("minProperties", 0) > len(set(node.get("required", ()))) + 1:
        _refuse("minProperties", place, "a key could come twice. List the keys in 'required'")
    if not isinstance(node.get("items"), list):  # It means nothing then, but llguidance would drop prefixItems.
        node.pop("additionalItems", None)


def _narrow_numbers(node: dict[str, Any], place: str) -> None:
    """llguidance is exact only for bounds that are inclusive and short, and a parser rounds what it lets through."""
    for key in ("const", "enum"):
        for one in (one for one in _leaves(node.get(key)) if type(one) in (int, float)):
            if abs(one) > 2**53 or (isinstance(one, float) and one != float(f"{one:.{_DIGITS}g}")):
                _refuse(key, place, f"{one!s:.40} would lose digits. Make it a string")
    for key, inward in _BOUNDS.items():
        inclusive = "minimum" if inward > 0 else "maximum"
        if key not in node:
            continue
        if isinstance(bound := node.pop(key), bool) and key != inclusive:  # As in draft 4.
            bound = node.get(inclusive) if bound else None
        elif type(bound) not in (int, float) or bound * inward > 2**53:
            _refuse(key, place, "it must be a number within 2^53")
        if bound is None or abs(bound) > 1e150:  # No number is written that long.
            continue
        if key != inclusive or not isinstance(bound, int) or abs(bound) > 2**53:
            exact = Decimal(str(max(-9e18, min(bound, 9e18))))
            unit = Decimal(1).scaleb(max(exact.adjusted() + 1 - _DIGITS, -_DIGITS))
            rounded = exact.quantize(unit, ROUND_CEILING if inward > 0 else ROUND_FLOOR)
            bound = float(rounded + inward * unit * (rounded == exact and key != inclusive))
        node[inclusive] = max(bound, node.get(inclusive, bound), key=lambda one: one * inward)


def _leaves(value: Any) -> Iterator[Any]:
    level = [value]
    while level:
        yield from level
        nested = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        level = [part for parts in nested for part in parts]


def _narrow_format(node: dict[str, Any]) -> None:
    if (name := str(node.get("format"))) in _FORMATS_OF_ANY_TEXT:
        del node["format"]
    elif name in _UUIDS:
        node["format"] = "uuid"
    if (pattern := (_REAL_TIMES | _UUIDS).get(name)) and node.setdefault("pattern", pattern) != pattern:
        node["allOf"] = [*node.get("allOf", ()), {"pattern": pattern}]


def _joins_objects(node: Mapping[str, Any]) -> bool:
    """Then one part's properties may be more than another lists."""
    ways = sum(key in node for key in _COMBINING) + any(key in node for key in _OF_OBJECTS)
    return ways > 1 or "oneOf" in node or len(node.get("allOf", ())) > 1


def _lists_all_it_needs(node: Mapping[str, Any]) -> bool:
    """Such an object gets no keys of the model's own invention, unless the schema asks for them."""
    listed = node.get("properties", {})
    has_more = "patternProperties" in node or "minProperties" in node
    return bool(listed) and not has_more and all(name in listed for name in node.get("required", ()))


def _takes_other_keys(node: Mapping[str, Any]) -> bool:
    return not node.keys().isdisjoint((*_MAPS, "required")) and node.get("additionalProperties") is not False
