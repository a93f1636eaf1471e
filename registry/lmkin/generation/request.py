"""What is asked of a model and what comes back, in no protocol's shape."""

import secrets
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lmkin.errors import UsageError
from lmkin.generation.sampling import Score
from lmkin.text.reply_parts import Parts


@dataclass(frozen=True, kw_only=True)
class Request:
    messages: Sequence[Mapping[str, Any]] = ()
    """In OpenAI's shape. A model without a chat template continues a single user message."""
    text: str | Sequence[int] | None = None
    """In place of messages: a text to continue, or its ids."""
    tools: Sequence[Any] = ()
    template_options: Mapping[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    """The end of the context is a limit too."""
    reasoning_budget: int | None = None
    """After this many tokens the reasoning is closed, and the model answers."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Under the names of `generate` and `Sampling`. They lie over the model's own settings."""
    stops: Sequence[str] = ()
    """They end an answer, but not the reasoning before it, nor a call."""
    one_call: bool = False
    must_call: Sequence[str] = ()
    """The reply is calls of the tools with these names. Calls of a tool marked `strict` always fit its parameters."""
    json_schema: Mapping[str, Any] | None = None
    """The answer is JSON that fits this, unless it calls a tool."""
    logprobs: int | None = None
    """Score each token, with this many alternatives."""
    score_prompt: bool = False
    owner: str = ""
    """Whose it is. A cache tells what an earlier prompt was, so requests of different owners share none."""

    @property
    def is_bound(self) -> bool:
        """Whether all of its answer is prescribed."""
        return self.json_schema is not None or bool(self.must_call)

    @property
    def is_constrained(self) -> bool:
        return self.is_bound or any(function.get("strict") for function in self.functions.values())

    @property
    def functions(self) -> dict[str, Mapping[str, Any]]:
        """By name. Other kinds of tools are a vendor's own, which only its template knows."""
        found = [tool.get("function") for tool in self.tools if "function" in tool or tool.get("type") == "function"]
        if not all(isinstance(one, Mapping) and isinstance(one.get("name"), str) and one["name"] for one in found):
            raise RequestError("Each tool needs a 'function' with a 'name'.", "tools")
        return {function["name"]: function for function in found}


class RequestError(UsageError):
    """`about` is the field of the `Request`, or the option, at fault, so that a protocol can give its own name."""

    def __init__(self, message: str, about: str = "", *, too_long: bool = False) -> None:
        super().__init__(message)
        self.about, self.too_long = about, too_long


@dataclass
class Progress:
    """What one step added to a reply."""

    text: str = ""
    """As the model wrote it, with the markup of reasoning and calls."""
    parts: Parts = field(default_factory=Parts)
    scores: list[tuple[int, Score]] = field(default_factory=list)
    finish: str | None = None
    """`stop`, `length`, `tool_calls` or `error`."""


@dataclass
class Reply(Progress):
    """All of it so far."""

    token_ids: list[int] = field(default_factory=list)
    """With the stop token, if one came."""
    prompt_ids: Sequence[int] = field(default=(), repr=False)
    prompt_scores: list[Score] = field(default_factory=list)
    """From the prompt's second token on."""
    reused: int = 0
    """How many of the prompt's tokens were in a cache already."""
    seconds_to_first_token: float = 0.0
    tokens_per_second: float | None = None
    """After the first token."""
    error: Exception | None = None
    stop_string: str | None = None
    """The one of the request's `stops` that ended it."""
    reasoning_tokens: int = 0

    @property
    def cut_short(self) -> bool:
        """It reached the limit of new tokens before the model stopped."""
        return self.finish == "length"


def message_fields(parts: Parts) -> dict[str, Any]:
    """Those of an assistant's message that are not empty."""
    calls = [
        {"id": new_call_id(), "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in parts.calls
    ]
    fields = {"content": parts.text, "reasoning_content": parts.reasoning, "tool_calls": calls}
    return {name: value for name, value in fields.items() if value}


def new_call_id() -> str:
    """Nine letters and digits, since some templates take no other id back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
