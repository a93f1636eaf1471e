from lmkin.modeling import DecoderConfig, DecoderForCausalLM
from lmkin_internlm import describe_decoder


class InternLMConfig(DecoderConfig):
    model_type = "internlm"
    describe = describe_decoder
    tokenizer_classes = ("InternLMTokenizer",)


class InternLM2Config(InternLMConfig):
    model_type = "internlm2"
    tokenizer_classes = ("InternLM2Tokenizer",)


class InternLMForCausalLM(DecoderForCausalLM):
    config_class = InternLMConfig


class InternLM2ForCausalLM(InternLMForCausalLM):
    config_class = InternLM2Config
