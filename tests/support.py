"""Reference data and small models that tests of several areas share."""

import json
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FAMILIES = ROOT / "tests" / "data" / "families"
VARIANTS = sorted(path.name for path in FAMILIES.iterdir())
MORE_FAMILIES = ROOT / "tests" / "data" / "more-families"
MORE_VARIANTS = sorted(path.name for path in MORE_FAMILIES.iterdir())
ALL_VARIANTS = VARIANTS + MORE_VARIANTS
REAL = ROOT.parent / "shared" / "real"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_VOCABULARY_HOLDERS = {
    "baichuan-": "baichuan-7b/tokenizer.model",
    "baichuan2": "baichuan2-7b/tokenizer.model",
    "chatglm-": "chatglm-6b/ice_text.model",
    "codeshell": "codeshell-7b/tokenizer.json",
    "glm-4": "glm-4-9b-chat/tokenizer.model",
    "internlm-": "internlm-7b/tokenizer.model",
    "internlm2": "internlm2-7b/tokenizer.model",
    "minicpm": "minicpm-2b/tokenizer.model",
    "chatglm": "chatglm2-6b/tokenizer.model",
    "qwen": "qwen-7b/qwen.tiktoken",
    "llama": "llama-2/tokenizer.model",
}


def reference(variant):
    """The folder with a variant's checkpoint, its adapters, and what the vendor's code computed from them."""
    return (MORE_FAMILIES if variant in MORE_VARIANTS else FAMILIES) / variant


def checkpoint(variant):
    return reference(variant) / "checkpoint"


def copy_of(variant, target):
    return Path(shutil.copytree(checkpoint(variant), target))


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def edit_json(path, *removed, **changed):
    data = {key: value for key, value in read(path).items() if key not in removed} | changed
    Path(path).write_text(json.dumps(data), encoding="utf-8")


def accepting(model):
    """Options for a GGUF export. llama.cpp cannot normalise text as Baichuan 1's vocabulary does."""
    vocabulary = Path(model, "tokenizer.model")
    return {"allow_other_ids": vocabulary.is_file() and b"nmt_nfkc" in vocabulary.read_bytes()}


def expected_tensors(variant):
    from safetensors.torch import load_file

    return load_file(reference(variant) / "expected.safetensors")


def real_folder(variant, target):
    """The vendor's own config and vocabulary, which are not ours to ship."""
    if not (REAL / variant).is_dir():
        pytest.skip("the vendors' own files are not here")
    target.mkdir(exist_ok=True)
    vocabulary = next(REAL / path for prefix, path in _VOCABULARY_HOLDERS.items() if variant.startswith(prefix))
    # Of the first InternLM, only the 20B's config is at hand.
    config = REAL / variant.replace("internlm-7b", "internlm-20b")
    for path in (*config.glob("*.json"), *(REAL / variant).glob("*.json"), vocabulary):
        shutil.copyfile(path, target / path.name)
    return target


def write_llama(folder, *, max_shard_size="1GB", **overrides):
    """A small random Llama with a sentencepiece vocabulary, laid out as Llama-2 is."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 608, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**{**sizes, **heads, "initializer_range": 0.15, **overrides}))
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    shutil.copyfile(checkpoint("chatglm2-6b") / "tokenizer.model", folder / "tokenizer.model")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    return folder


def load_for_inference(resolved, adapter=None, **options):
    """The transformers model and tokenizer that the commands would use if there were no engine."""
    from dataclasses import replace

    from lmkin.generation.opening import load_models, load_tokenizers
    from lmkin.generation.plan import make_plan

    plan = replace(make_plan(resolved, [adapter], **options), reason="a test asks for it")
    (model,) = load_models(plan, load_tokenizers(plan))
    return model.module, model.tokenizer
