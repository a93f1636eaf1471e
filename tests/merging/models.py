"""Tiny models and adapters, and the live adapter's outputs: the truth that a merge must reproduce."""

import warnings

import torch
import transformers

from lmkin.compat.bitsandbytes import import_bitsandbytes

import_bitsandbytes()
from peft import LoraConfig, PeftModel, get_peft_model  # noqa: E402

VOCABULARY = 48
IDS = torch.tensor([[1, 5, 7, 47, 3, 20, 9, 33]])
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
_ENCODER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
_VISION = {**_ENCODER, "image_size": 8, "patch_size": 4}
_TEXT = {**_ENCODER, "vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SEQ2SEQ = {"vocab_size": VOCABULARY, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 40}
_SEQ2SEQ |= {"decoder_ffn_dim": 40, "encoder_attention_heads": 4, "decoder_attention_heads": 4}
_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
MODELS = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "tied": ("LlamaForCausalLM", {**_DECODER, "tie_word_embeddings": True}),
    "biased": ("LlamaForCausalLM", {**_DECODER, "attention_bias": True, "mlp_bias": True}),
    "qwen2": ("Qwen2ForCausalLM", _DECODER),
    "gemma": ("GemmaForCausalLM", {**_DECODER, "head_dim": 8}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4, **_IDS}),
    "neox": ("GPTNeoXForCausalLM", _TEXT),
    "falcon": ("FalconForCausalLM", _TEXT),
    "opt": ("OPTForCausalLM", {**_TEXT, "ffn_dim": 40, "word_embed_proj_dim": 32}),
    "mixtral": ("MixtralForCausalLM", {**_DECODER, "num_local_experts": 3}),
    "gpt_oss": ("GptOssForCausalLM", {**_DECODER, "head_dim": 8, "num_local_experts": 3, "num_experts_per_tok": 2}),
    "bert": ("BertForMaskedLM", _TEXT),
    "nomic": ("NomicBertModel", _TEXT),
    "mamba2": ("Mamba2ForCausalLM", {**_DECODER, "num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 8}),
    "bert_body": ("BertModel", _TEXT),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 40, "num_layers": 1},
    ),
    "bart": ("BartForConditionalGeneration", _SEQ2SEQ),
    "whisper": ("WhisperForConditionalGeneration", {**_SEQ2SEQ, **_IDS, "num_mel_bins": 6, "max_source_positions": 5}),
    "wav2vec2": ("Wav2Vec2Model", {**_ENCODER, "conv_dim": [6, 6], "conv_kernel": [40, 9], "conv_stride": [40, 9]}),
    "vit": ("ViTForImageClassification", _VISION),
    "siglip": ("SiglipVisionModel", _VISION),
    "clip_vision": ("CLIPVisionModel", _VISION),
    "clip": ("CLIPModel", {"vision_config": _VISION, "text_config": _TEXT, "projection_dim": 16}),
    "convnext": ("ConvNextModel", {"num_stages": 1, "hidden_sizes": [8], "depths": [1], "image_size": 8}),
}


def write_base(name, folder, seed=0, dtype=torch.float32, **changes):
    class_name, settings = MODELS[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(**{**settings, **changes}))
    # The default start is so small, and its biases so zero, that wrong merges would go unseen.
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained(folder)
    return folder


def load(folder, class_name=None, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    model_class = getattr(transformers, class_name or config.architectures[0])
    return model_class.from_pretrained(folder, **{"dtype": torch.float32, **options}).eval()


def load_merged(folder, class_name=None):
    config = transformers.AutoConfig.from_pretrained(folder)
    model_class = getattr(transformers, class_name or config.architectures[0])
    model, report = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    assert class_name or not report["unexpected_keys"]
    return model.eval()


@torch.no_grad()
def outputs(model, ids=IDS):
    model = model.get_base_model() if isinstance(model, PeftModel) else model
    noise = torch.Generator().manual_seed(1)
    inputs = {"input_ids": ids}
    if model.main_input_name == "input_features":
        inputs = {"input_features": torch.randn(1, 6, 10, generator=noise)}
    if model.main_input_name == "input_values":
        inputs = {"input_values": torch.randn(1, 2000, generator=noise)}
    if model.main_input_name == "pixel_values":
        inputs = {}
    if model.main_input_name == "pixel_values" or type(model).__name__ == "CLIPModel":
        inputs["pixel_values"] = torch.randn(1, 3, 8, 8, generator=noise)
    if getattr(model.config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = ids
    found = model(**inputs)
    names = ("logits", "last_hidden_state", "pooler_output", "image_embeds", "text_embeds")
    return torch.cat([found[name].flatten().float() for name in names if name in found])


def train(model, folder, save=None, size=0.1, **settings):
    """Put LoRA on `model`, move everything trainable as training would, save it, and return the live model."""
    torch.manual_seed(2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        live = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 6, **settings}))
        for parameter in {p.data_ptr(): p for p in live.parameters() if p.requires_grad}.values():
            parameter.data.add_(size * torch.randn_like(parameter))
        live.save_pretrained(folder, **(save or {}))
    return live.eval()


def assert_same(found, wanted, without=None, tolerance=1e-4):
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=0)
    if without is not None:
        assert (without - wanted).abs().max() > 100 * tolerance, "the adapter must matter"
