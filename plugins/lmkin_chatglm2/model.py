from typing import ClassVar

from lmkin.modeling import DecoderConfig, DecoderForCausalLM
from lmkin_chatglm2 import describe_decoder


class ChatGLMConfig(DecoderConfig):
    model_type = "chatglm"
    describe = describe_decoder
    tokenizer_classes = ("ChatGLMTokenizer",)
    attribute_map: ClassVar = {"vocab_size": "padded_vocab_size", "num_hidden_layers": "num_layers"}


class ChatGLMForConditionalGeneration(DecoderForCausalLM):
    config_class = ChatGLMConfig
