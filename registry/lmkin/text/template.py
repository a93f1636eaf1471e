"""Chat templates, rendered as transformers renders them but without importing it."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.meta import find_undeclared_variables
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from lmkin.errors import UsageError
from lmkin.text.thoughts import REASONING_KEYS

Span = tuple[int, int]

_PROGRESS = "_lmkin_progress"
_NOW: ContextVar[datetime | None] = ContextVar("now", default=None)


@contextmanager
def clock_stopped_at(moment: datetime) -> Iterator[None]:
    """Some templates write the date, and a run that resumes on another day must have the same tokens."""
    earlier = _NOW.set(moment)
    try:
        yield
    finally:
        _NOW.reset(earlier)


def render_template(template: str, variables: Mapping[str, Any]) -> tuple[str, list[Span]]:
    """The text, and where its `generation` blocks are in it."""
    progress, pieces = _Progress(), []
    try:
        plain = {"tools": None, "documents": None, "add_generation_prompt": False} | _plain(variables)
        plain["messages"] = [_with_reasoning(message) for message in plain.get("messages", ())]
        for piece in _compile(template).generate(plain | {_PROGRESS: progress}):
            pieces.append(piece)
            progress.length += len(piece)
    except Exception as error:  # A template is a program, and fails in any way that Python can.
        raise UsageError(f"The chat template does not accept this conversation: {error}") from error
    return "".join(pieces), progress.spans


@functools.lru_cache(maxsize=32)
def template_variables(template: str) -> frozenset[str]:
    """The names that the template reads. Any other option would have no effect."""
    try:
        return frozenset(find_undeclared_variables(_environment().parse(template)))
    except TemplateError as error:
        raise UsageError(f"The chat template is not valid Jinja: {error}") from error


@dataclass
class _Progress:
    length: int = 0
    spans: list[Span] = field(default_factory=list)


class _GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_mark", [nodes.ContextReference()]), [], [], body).set_lineno(line)

    def _mark(self, context: Context, caller: Callable[[], str]) -> str:
        text, progress = caller(), context[_PROGRESS]
        progress.spans.append((progress.length, progress.length + len(text)))
        return text


class _PublicNamespace(Namespace):
    """Python looks up some underscored attributes by itself, which would lead a template out of the sandbox."""

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise TemplateError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)


def _namespace(*initial: Any, **more: Any) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*initial, **more).items():
        namespace[name] = value
    return namespace


def _dict(*initial: Any, **more: Any) -> dict[Any, Any]:
    """In place of the class, whose unbound methods would change what the sandbox keeps immutable."""
    return dict(*initial, **more)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.cache
def _environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda pattern: (_NOW.get() or datetime.now()).strftime(pattern),
        namespace=_namespace,
        dict=_dict,
    )
    return environment


@functools.lru_cache(maxsize=32)
def _compile(template: str) -> Template:
    return _environment().from_string(template)


def _plain(value: Any) -> Any:
    """JSON's types only, so that a template can call no method of the caller's objects."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else str(value)


def _with_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """Templates look for a reply's reasoning under different names."""
    reasoning = next((message[key] for key in REASONING_KEYS if message.get(key) is not None), None)
    return message if reasoning is None else message | dict.fromkeys(REASONING_KEYS, reasoning)
