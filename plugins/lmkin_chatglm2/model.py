import ast
import json
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from lmkin.architecture import NAME_KEY
from lmkin.chat.vendor_calls import Exchange, Message, VendorCalls, as_messages, left_out
from lmkin.errors import UsageError
from lmkin.modeling import DecoderConfig, DecoderForCausalLM
from lmkin_chatglm2 import chat_format, describe_decoder, generation_of

History = Sequence[Any] | None
"""Pairs of a question and its reply in ChatGLM2, and messages in its successors."""


class ChatGLMConfig(DecoderConfig):
    model_type = "chatglm"
    describe = describe_decoder
    tokenizer_classes = ("ChatGLMTokenizer", "ChatGLM4Tokenizer")
    attribute_map: ClassVar = {"vocab_size": "padded_vocab_size", "num_hidden_layers": "num_layers"}

    pre_seq_len: int | None = None  # As a field, a keyword of this name is refused, and not dropped.


class ChatGLMForConditionalGeneration(VendorCalls, DecoderForCausalLM):
    config_class = ChatGLMConfig

    stream_generate = left_out("stream_generate", "Use stream_chat(), or generate(..., streamer=...).")

    def build_inputs(self, tokenizer: Any, query: str, history: History = None) -> Any:
        return tokenizer([tokenizer.build_prompt(query, history)], return_tensors="pt").to(self.device)

    def chat(
        self, tokenizer: Any, query: str, history: History = None, role: str = "user", **options: Any
    ) -> tuple[Any, list[Any]]:
        """The reply and the new history. The call of a tool is a dict of its `name` and its `parameters`."""
        return self._answer(self._exchange(tokenizer, query, history, role, options).whole(), query, history, role)

    def stream_chat(
        self,
        tokenizer: Any,
        query: str,
        history: History = None,
        role: str = "user",
        past_key_values: Any = None,
        return_past_key_values: bool = False,
        **options: Any,
    ) -> Iterator[tuple[Any, ...]]:
        """What stands for `past_key_values` saves reading `history` again. The reply is the same without it."""
        if past_key_values is not None and not history:
            raise UsageError("Pass the history together with past_key_values: the prompt is made from the history.")
        exchange = self._exchange(tokenizer, query, history, role, options, past_key_values)
        kept = (exchange.conversation,) if return_past_key_values else ()
        return ((*self._answer(text, query, history, role), *kept) for text in exchange.growing())

    def process_response(self, output: str, history: Sequence[Message] | None = None) -> Any:
        """With a history, the last part of a reply that may call tools, and the history with all of its parts."""
        if history is None:
            return output.strip().replace("[[训练时间]]", "2023年")
        messages = list(history)
        for part in output.split("<|assistant|>"):
            name, _, content = part.partition("\n") if "\n" in part else ("", "", part)
            content = content.removeprefix(" ") if name.strip() else content.strip()
            messages.append({"role": "assistant", "metadata": name.strip(), "content": content})
        if not name.strip():
            return self.process_response(content), messages
        arguments = _arguments(content) if "tools" in messages[0] else None
        return {"name": name.strip()} | (
            {"content": content} if arguments is None else {"parameters": arguments}
        ), messages

    def _exchange(
        self, tokenizer: Any, query: str, history: History, role: str, options: dict[str, Any], kept: Any = None
    ) -> Exchange:
        name = getattr(self.config, NAME_KEY)
        family, is_second = chat_format(name), generation_of(name) == 2
        if is_second and role != "user":
            raise UsageError(f"ChatGLM2 has no role {role!r}. Pass the arguments after history by keyword.")
        messages = as_messages(history, query) if is_second else [*(history or ()), {"role": role, "content": query}]
        # The vendor's long-context releases raise their default to their length.
        longest = self.architecture.max_positions if name.endswith(("-32k", "-1m")) else 8192
        return Exchange(
            *(self, tokenizer, messages, {**family.sampling, "max_length": longest, **options}),
            stop_tokens=family.stop_tokens,
            skip_special_tokens=is_second,
            conversation=kept,
        )

    def _answer(self, text: str, query: str, history: History, role: str) -> tuple[Any, list[Any]]:
        if generation_of(getattr(self.config, NAME_KEY)) == 2:
            return (reply := self.process_response(text)), [*(history or ()), (query, reply)]
        reply, messages = self.process_response(text, [*(history or ()), {"role": role, "content": query}])
        return reply, messages


def _arguments(content: str) -> Any:
    """GLM-4's JSON, or the keywords of ChatGLM3's Python call. Unlike the vendor's code, this runs nothing."""
    source = content.strip().removeprefix("```python").removesuffix("```").strip()
    try:
        if source.startswith("{"):
            return json.loads(source)
        call = ast.parse(source, mode="eval").body
        if isinstance(call, ast.Call) and not call.args:
            return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass  # Not whole yet, or not a call with plain values.
    return None
