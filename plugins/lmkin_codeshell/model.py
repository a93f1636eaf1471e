from lmkin.modeling import DecoderConfig, DecoderForCausalLM
from lmkin_codeshell import describe_decoder


class CodeShellConfig(DecoderConfig):
    model_type = "codeshell"
    describe = describe_decoder


class CodeShellForCausalLM(DecoderForCausalLM):
    config_class = CodeShellConfig
