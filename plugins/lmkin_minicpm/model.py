from lmkin.modeling import DecoderConfig, DecoderForCausalLM
from lmkin_minicpm import describe_decoder


class MiniCPMConfig(DecoderConfig):
    model_type = "minicpm"
    describe = describe_decoder


class MiniCPMForCausalLM(DecoderForCausalLM):
    config_class = MiniCPMConfig
