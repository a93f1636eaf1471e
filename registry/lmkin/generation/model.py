"""A model that is ready to write: what runs it, and how it converses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lmkin.errors import UsageError
from lmkin.generation.scheduler import Backend
from lmkin.hookspecs import ChatFormat
from lmkin.text.encoding import dialect_of, encode_prompt, encode_text
from lmkin.text.template import template_variables

_SET_BY_LMKIN = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True, kw_only=True, eq=False)
class TextModel:
    """A base, or one adapter on it. Those of one base share their `backend`."""

    backend: Backend
    adapter: object | None = None
    """What the backend takes in a `Feed`."""
    module: Any = None
    """The transformers model, unless the engine runs it."""
    runs_on: str = ""
    tokenizer: Any
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Its own `generate` options."""
    stop_ids: Sequence[int]
    chat_format: ChatFormat | None = None
    """Only if it has a chat template."""
    context_length: int
    vocabulary: int
    """How many rows its embedding has."""
    token_bytes: int
    """What one token takes in a cache."""
    cache_dtype: str = "float16"

    @property
    def stop_strings(self) -> list[str]:
        own = self.settings.get("stop_strings") or ()
        return [*([own] if isinstance(own, str) else own), *(self.chat_format.stop_strings if self.chat_format else ())]

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Any] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The prompt's ids, of which a prompt that is too long gets only enough to tell."""
        if self.tokenizer.chat_template:
            self.check_options(options or {}, with_tools=bool(tools))
            limit = self.context_length
            return encode_prompt(self.tokenizer, messages, tools=tools, options=options, max_tokens=limit)
        if tools or options or [message["role"] for message in messages] != ["user"]:
            raise UsageError("This model has no chat template, so it can only continue a text.")
        return self.encode_text(messages[0]["content"])

    def encode_text(self, text: str) -> list[int]:
        return encode_text(self.tokenizer, text, max_tokens=self.context_length)

    def check_options(self, options: Mapping[str, Any], *, with_tools: bool = False) -> None:
        if not options:
            return
        read = template_variables(dialect_of(self.tokenizer, with_tools=with_tools).template)
        known = sorted(read.difference(_SET_BY_LMKIN, self.tokenizer.special_tokens_map, ("bos_token", "eos_token")))
        for name in options.keys() - known:
            raise UsageError(f"The chat template has no option {name!r}. It reads {', '.join(known) or 'none'}.")

    def check_prompt(self, ids: Sequence[int]) -> None:
        length = self.context_length
        if not 0 < len(ids) < length:
            count = f"more than {length}" if len(ids) > length else len(ids)
            raise UsageError(f"The prompt has {count} tokens, and this model takes 1 to {length - 1}.")
        if min(ids) < 0 or max(ids) >= self.vocabulary:
            index = min(ids) if min(ids) < 0 else max(ids)
            token = self.tokenizer.backend_tokenizer.id_to_token(index) if 0 <= index < 2**32 else None
            named = f"The token {token!r}" if token else "A token"
            raise UsageError(f"{named} has id {index}, but the model's embedding has only {self.vocabulary} rows.")
