from lmkin.modeling import DecoderConfig, DecoderForCausalLM
from lmkin_qwen import describe_decoder


class QWenConfig(DecoderConfig):
    model_type = "qwen"
    describe = describe_decoder
    tokenizer_classes = ("QWenTokenizer",)


class QWenLMHeadModel(DecoderForCausalLM):
    config_class = QWenConfig
