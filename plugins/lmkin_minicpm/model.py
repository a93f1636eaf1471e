from typing import Any

from lmkin.chat.vendor_calls import Exchange, Message, VendorCalls
from lmkin.modeling import DecoderConfig, DecoderForCausalLM
from lmkin_minicpm import chat_format, describe_decoder


class MiniCPMConfig(DecoderConfig):
    model_type = "minicpm"
    describe = describe_decoder
    tokenizer_classes = ("LlamaTokenizer",)


class MiniCPMForCausalLM(VendorCalls, DecoderForCausalLM):
    config_class = MiniCPMConfig

    def chat(
        self,
        tokenizer: Any,
        query: str,
        history: list[Message] | None = None,
        role: str = "user",
        max_length: int = 4096,
        **options: Any,
    ) -> tuple[str, list[Message]]:
        """The reply and the history, which grows in place."""
        family, question, history = chat_format(), {"role": role, "content": query}, [] if history is None else history
        options = {**family.sampling, "max_length": max_length, **options}
        reply = Exchange(self, tokenizer, [*history, question], options, stop_strings=family.stop_strings).whole()
        history += [question, {"role": "assistant", "content": reply}]
        return reply, history
