from collections.abc import Iterator
from typing import Any

from lmkin.chat.vendor_calls import Exchange, Rounds, VendorCalls, as_messages, left_out
from lmkin.modeling import DecoderConfig, DecoderForCausalLM
from lmkin_codeshell import chat_format, describe_decoder


class CodeShellConfig(DecoderConfig):
    model_type = "codeshell"
    describe = describe_decoder
    tokenizer_classes = ("GPT2Tokenizer",)
    older_model_types = ("kclgpt",)


class CodeShellForCausalLM(VendorCalls, DecoderForCausalLM):
    config_class = CodeShellConfig

    generate_stream = left_out("generate_stream", "Use chat(..., stream=True), or generate(..., streamer=...).")

    def build_chat_input(self, query: str, history: Rounds | None, tokenizer: Any, max_new_tokens: int = 0) -> Any:
        messages = as_messages(history, query)
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        room = self.architecture.max_positions - (max_new_tokens or self.generation_config.max_new_tokens or 0)
        return ids[:, -room:].to(self.device)

    def chat(
        self,
        query: str,
        history: Rounds | None,
        tokenizer: Any,
        stream: bool = False,
        generation_config: Any = None,
        **options: Any,
    ) -> str | Iterator[str]:
        """The reply, or with `stream` the reply so far at each step. Neither has the format's space or end marker."""
        messages, options = as_messages(history, query), {"generation_config": generation_config, **options}
        exchange = Exchange(self, tokenizer, messages, options, stop_strings=chat_format().stop_strings)
        if stream:
            return (reply.removeprefix(" ") for reply in exchange.growing())
        return exchange.whole().removeprefix(" ")
