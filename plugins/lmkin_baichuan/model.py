from collections.abc import Iterator, Sequence
from typing import Any

from lmkin.chat.vendor_calls import Exchange, Message, VendorCalls
from lmkin.modeling import DecoderConfig, DecoderForCausalLM
from lmkin_baichuan import describe_decoder


class BaichuanConfig(DecoderConfig):
    model_type = "baichuan"
    describe = describe_decoder
    tokenizer_classes = ("BaichuanTokenizer", "BaiChuanTokenizer")


class BaichuanForCausalLM(VendorCalls, DecoderForCausalLM):
    config_class = BaichuanConfig

    def chat(
        self,
        tokenizer: Any,
        messages: Sequence[Message],
        stream: bool = False,
        generation_config: Any = None,
        **options: Any,
    ) -> str | Iterator[str]:
        """The reply, or with `stream` the reply so far at each step."""
        exchange = Exchange(self, tokenizer, messages, {"generation_config": generation_config, **options})
        return exchange.growing() if stream else exchange.whole()
