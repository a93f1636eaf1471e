from collections.abc import Iterator
from typing import Any

from lmkin.architecture import NAME_KEY
from lmkin.chat.vendor_calls import Exchange, Rounds, VendorCalls, as_messages
from lmkin.modeling import DecoderConfig, DecoderForCausalLM
from lmkin_internlm import SYSTEM, chat_format, describe_decoder


class InternLMConfig(DecoderConfig):
    model_type = "internlm"
    describe = describe_decoder
    tokenizer_classes = ("InternLMTokenizer",)


class InternLM2Config(InternLMConfig):
    model_type = "internlm2"
    tokenizer_classes = ("InternLM2Tokenizer",)


class InternLMForCausalLM(VendorCalls, DecoderForCausalLM):
    config_class = InternLMConfig
    _no_system: str | None = ""
    """The system message with which the template writes none."""

    def build_inputs(
        self, tokenizer: Any, query: str, history: Rounds | None = None, meta_instruction: str = ""
    ) -> Any:
        messages = as_messages(history, query, system=meta_instruction or self._no_system)
        return tokenizer.apply_chat_template([messages], add_generation_prompt=True, return_tensors="pt")

    def chat(
        self, tokenizer: Any, query: str, history: Rounds | None = None, streamer: Any = None, **options: Any
    ) -> tuple[str, list[Any]]:
        """The reply and the new history. `meta_instruction` is the system message."""
        reply = self._exchange(tokenizer, query, history, streamer=streamer, **options).whole()
        return reply, [*(history or ()), (query, reply)]

    def stream_chat(
        self, tokenizer: Any, query: str, history: Rounds | None = None, **options: Any
    ) -> Iterator[tuple[str, list[Any]]]:
        replies = self._exchange(tokenizer, query, history, **options).growing()
        return ((reply, [*(history or ()), (query, reply)]) for reply in replies)

    def _exchange(
        self, tokenizer: Any, query: str, history: Rounds | None, meta_instruction: str = SYSTEM, **options: Any
    ) -> Exchange:
        family = chat_format(getattr(self.config, NAME_KEY))
        messages = as_messages(history, query, system=meta_instruction or self._no_system)
        options = {"max_new_tokens": 1024, **family.sampling, **options}
        return Exchange(self, tokenizer, messages, options, stop_tokens=family.stop_tokens)


class InternLM2ForCausalLM(InternLMForCausalLM):
    config_class = InternLM2Config
    _no_system = None
