from lmkin.modeling import DecoderConfig, DecoderForCausalLM
from lmkin_wren import describe_decoder


class WrenConfig(DecoderConfig):
    model_type = "wren"
    describe = describe_decoder


class WrenForCausalLM(DecoderForCausalLM):
    config_class = WrenConfig
