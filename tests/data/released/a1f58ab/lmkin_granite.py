from lmkin import ModelSpec, hookimpl
from lmkin.architecture import llama_style


@hookimpl
def model_specs():
    return [ModelSpec(name="granite", config_type="granite")]


@hookimpl
def identify_model(config):
    return "granite" if config.get("model_type") == "granite" else None


@hookimpl
def describe_decoder(config):  # How it differs from a Llama.
    return llama_style(
        config,
        known=("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"),
        embedding_scale=config["embedding_multiplier"],
        attention_scale=config["attention_multiplier"],
        residual_scale=config["residual_multiplier"],
        logit_scale=1 / config["logits_scaling"],
    )
