from lmkin import ModelSpec, hookimpl
from lmkin.architecture import llama_style


@hookimpl
def model_specs():
    return [ModelSpec(name="ernie", config_type="ernie4_5")]


@hookimpl
def identify_model(config):
    return "ernie" if config.get("model_type") == "ernie4_5" else None


@hookimpl
def describe_decoder(config):  # How it differs from a Llama.
    biases = dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias"), config.get("use_bias", False))
    return llama_style({"tie_word_embeddings": True, **config}, known=["use_bias"], interleaved=True, **biases)
