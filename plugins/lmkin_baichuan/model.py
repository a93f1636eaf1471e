from lmkin.modeling import DecoderConfig, DecoderForCausalLM
from lmkin_baichuan import describe_decoder


class BaichuanConfig(DecoderConfig):
    model_type = "baichuan"
    describe = describe_decoder
    tokenizer_classes = ("BaichuanTokenizer", "BaiChuanTokenizer")


class BaichuanForCausalLM(DecoderForCausalLM):
    config_class = BaichuanConfig
