"""What the vendors' `model.chat()` methods have in common. A plugin adds its vendor's arguments and history."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from lmkin.chat.conversation import Conversation
from lmkin.errors import UsageError
from lmkin.text.encoding import encode_conversation
from lmkin.text.profile import as_ids, as_strings
from lmkin.text.streaming import before_stop

Message = Mapping[str, Any]
Rounds = Sequence[Sequence[str]]
"""Pairs of a question and its reply."""


def as_messages(history: Rounds | None, query: str, *, system: str | None = None) -> list[Message]:
    messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
    for pair in history or ():
        if isinstance(pair, str | Mapping) or len(pair) != 2:
            raise UsageError(f"This model's history is a list of (question, reply) pairs, not of {pair!r:.60}.")
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return [*messages, {"role": "user", "content": query}]


def left_out(name: str, replacement: str) -> Callable[..., NoReturn]:
    """A method in the place of a vendor's that lmkin does not have."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UsageError(f"lmkin does not have the vendor's {name}(). {replacement}")

    return refuse


class VendorCalls:
    """Mixed into a family's model class, before its base."""

    quantize = left_out(
        "quantize",
        "Quantise while loading: on a CPU with lmkin.lowbit.AutoModelForCausalLM.from_pretrained(model, "
        "load_in_4bit=True), on a GPU with quantization_config=BitsAndBytesConfig(load_in_4bit=True).",
    )

    @classmethod
    def from_pretrained(cls, source: Any, *arguments: Any, **options: Any) -> Any:
        """Also takes the `device` and `empty_init` of the vendors' constructors."""
        options.pop("empty_init", None)
        if (device := options.pop("device", None)) is not None and source is not None:
            options["device_map"] = device
        return super().from_pretrained(source, *arguments, **options)  # type: ignore[misc]


class Exchange:
    """The reply to the last of `messages`, as text that the tokenizer decodes.

    `options` are those of `generate`, where `None` is the same as leaving one out. A reply ends at `stop_tokens` also
    when a script has replaced the model's generation config. `conversation` is an earlier exchange's, for its cache.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        messages: Sequence[Message],
        options: Mapping[str, Any],
        *,
        stop_tokens: Iterable[str] = (),
        stop_strings: Sequence[str] = (),
        skip_special_tokens: bool = True,
        conversation: Conversation | None = None,
    ) -> None:
        if not tokenizer.chat_template:
            raise UsageError(
                f"{tokenizer.name_or_path} was loaded as a base model, which has no chat format. If it was tuned to "
                "chat, give the name of its family's chat model, and the folder as model_dir=."
            )
        if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise UsageError("This model's history is a list of messages, each with a role and a content.")
        is_reusable = isinstance(conversation, Conversation) and conversation.model is model
        self.conversation = conversation if conversation and is_reusable else Conversation(model, tokenizer)
        self._messages, self._tokenizer = [dict(message) for message in messages], tokenizer
        self._stop_strings, self._skips = stop_strings, skip_special_tokens
        self._options = options = {name: value for name, value in options.items() if value is not None}
        config = options.get("generation_config") or model.generation_config
        own_stops = list(map(tokenizer.backend_tokenizer.token_to_id, stop_tokens))
        stated = options.get("eos_token_id", config.eos_token_id)
        options["eos_token_id"] = as_ids(stated, own_stops, tokenizer.eos_token_id)
        options["stop_strings"] = [*as_strings(options.get("stop_strings")), *stop_strings]
        options.setdefault("pad_token_id", tokenizer.pad_token_id)
        # A caller's max_length goes before the model's own max_new_tokens.
        stated = None if "max_length" in options and config is model.generation_config else config.max_new_tokens
        if options.setdefault("max_new_tokens", stated) is None:
            options["max_new_tokens"] = self._room(options.get("max_length", config.max_length))

    def whole(self) -> str:
        self.conversation.messages = self._messages[:-1]
        self.conversation.reply(self._messages[-1], **self._options)
        return self._text()

    def growing(self) -> Iterator[str]:
        """The reply so far, each time that it has grown. The last is the whole, even if that is empty."""
        self.conversation.messages, shown = self._messages[:-1], None
        for _ in self.conversation.stream(self._messages[-1], **self._options):
            if (text := self._text(last=False)) != shown and not text.endswith("\ufffd"):
                yield (shown := text)
        if (text := self._text()) != shown:
            yield text

    def _text(self, *, last: bool = True) -> str:
        """The vendors decode the whole reply each time, with their tokenizer's own clean-up."""
        ids = [index for index in self.conversation.reply_ids if index not in self._options["eos_token_id"]]
        text: str = self._tokenizer.decode(ids, skip_special_tokens=self._skips)
        return text[: before_stop(text, self._stop_strings, last=last)[0]]

    def _room(self, max_length: int | None) -> int:
        """A conversation that has outgrown the model itself loses its oldest turns instead."""
        context = self.conversation.context_length
        used = len(encode_conversation(self._tokenizer, self._messages, add_generation_prompt=True).ids)
        if max_length is not None and used >= max_length and max_length < context:
            raise UsageError(f"The prompt has {used} tokens, which leaves no room in max_length={max_length}.")
        return min(max_length or context, context) - used if used < context else context // 2
