"""Pieces of a template in Go's syntax, with the few functions that Ollama adds."""

import calendar
import re
from collections.abc import Callable, Sequence

_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n"}

# Go writes JSON without spaces and escapes HTML, which the model was not trained on. These two walk through it, outside
# and inside a string. Go allows 100,000 levels of calls.
SPACED_JSON = (
    '{{ define "spaced" }}{{ if gt (len .) 90000 }}{{ . }}{{ else if . }}{{ $c := slice . 0 1 }}{{ $c }}'
    '{{ if eq $c "," ":" }}{{ " " }}{{ end }}{{ if eq $c "\\"" }}{{ template "string" slice . 1 }}'
    '{{ else }}{{ template "spaced" slice . 1 }}{{ end }}{{ end }}{{ end }}'
    '{{ define "string" }}{{ $c := slice . 0 1 }}{{ $code := printf "%.6s" . }}'
    '{{ if eq $c "\\"" }}{{ $c }}{{ template "spaced" slice . 1 }}'
    '{{ else if ne $c "\\\\" }}{{ $c }}{{ template "string" slice . 1 }}'
    + "".join(
        f'{{{{ else if eq $code "\\\\u{ord(one):04x}" }}}}{one}{{{{ template "string" slice . 6 }}}}' for one in "<>&"
    )
    + '{{ else }}{{ slice . 0 2 }}{{ template "string" slice . 2 }}{{ end }}{{ end }}'
)


def action(code: str) -> str:
    return "{{ " + code + " }}"


def literal(text: str) -> str:
    return action('"' + "".join(_ESCAPES.get(one) or _visible(one) for one in text) + '"') if text else ""


def branches(cases: Sequence[tuple[str, str]], otherwise: str = "") -> str:
    """The text of the first case whose condition holds. The conditions must exclude each other."""
    kept = [(condition, text) for condition, text in cases if text != otherwise]
    if not kept:
        return otherwise
    chain = "".join(action("else " * bool(n) + f"if {condition}") + text for n, (condition, text) in enumerate(kept))
    return chain + (action("else") + otherwise) * bool(otherwise) + action("end")


def for_each_case(conditions: Sequence[str], text: Callable[..., str]) -> str:
    """`text` gets whether each condition holds. Those that make no difference are not asked."""
    if not conditions:
        return text()
    holds, fails = (for_each_case(conditions[1:], lambda *rest, is_so=one: text(is_so, *rest)) for one in (True, False))
    return branches([(conditions[0], holds)], fails)


def date(pattern: str, source: str) -> str:
    """`strftime` for Ollama's `currentDate` or `yesterdayDate`, which tell no weekday and no time."""

    def part(start: int, end: int) -> str:
        return f"slice {source} {start} {end}"

    def unpadded(start: int, pad: str = "") -> str:
        is_small = f'eq ({part(start, start + 1)}) "0"'
        return branches([(is_small, literal(pad) + action(part(start + 1, start + 2)))], action(part(start, start + 2)))

    def month(names: Sequence[str]) -> str:
        return branches([(f'eq ({part(5, 7)}) "{number:02}"', literal(names[number])) for number in range(1, 13)])

    fields = {"%Y": action(part(0, 4)), "%y": action(part(2, 4)), "%m": action(part(5, 7)), "%d": action(part(8, 10))}
    fields |= {"%-m": unpadded(5), "%-d": unpadded(8), "%e": unpadded(8, " "), "%F": action(source), "%%": "%"}
    fields |= {"%b": month(calendar.month_abbr), "%B": month(calendar.month_name)}  # type: ignore[arg-type]
    fields |= dict.fromkeys(("%H", "%M", "%S"), "00")
    pieces = re.split(r"(%-?.)", re.sub(r"%[aA],? ?", "", pattern))
    return "".join(fields.get(piece, "") if place % 2 else literal(piece) for place, piece in enumerate(pieces))


def protected(template: str) -> str:
    """A plugin's template with what Ollama would drop escaped, within its actions and between them."""
    parts = re.split(r'(\{\{(?:"(?:[^"\\]|\\.)*"|[^"])*?\}\})', template)
    return "".join(
        "".join(
            one if one.isprintable() or one in "\n\t" else _visible(one) if place % 2 else literal(one) for one in part
        )
        for place, part in enumerate(parts)
    )


def _visible(character: str) -> str:
    """Ollama's parser drops what does not print, such as U+3000, a no-break space or a joiner."""
    return character if character.isprintable() else f"\\U{ord(character):08x}"
