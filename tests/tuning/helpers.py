import json
import shutil
from itertools import groupby

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, TokenizersBackend

import lmkin
from lmkin.data.tokens import UNTRAINED
from tests.support import checkpoint, edit_json

PAIRS = [
    ("Hello", "Good day"),
    ("Who is there?", "It is the model, and no one else at all"),
    ("Count to three for me, slowly and with care", "one two three"),
    ("Why?", "So"),
    ("Say more", "Here is more, and then some more"),
    ("What is it?", "A test"),
    ("Is this the last one of them?", "Yes"),
]
SMALL = {"vocab_size": 640, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def write_examples(path, pairs=PAIRS):
    path.write_text("".join(json.dumps({"prompt": q, "completion": a}) + "\n" for q, a in pairs), encoding="utf-8")
    return path


def trained_runs(example):
    return [list(run) for trained, run in groupby(example.targets.tolist(), lambda t: t != UNTRAINED) if trained]


def weights(folder):
    return load_file(folder / "adapter_model.safetensors")


def write_stock_model(folder, model_type, **config):
    """A small random model of an architecture that no plugin claims, with a tokenizer that has no chat template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    vocabulary = {piece: index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    extra = ["<|open|>", "<|close|>"]
    tokenizer = TokenizersBackend(tokenizer_object=backend, eos_token="<|end|>", extra_special_tokens=extra)
    tokenizer.save_pretrained(folder)
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
    config = AutoConfig.for_model(model_type, **{**SMALL, **ids, **config})
    torch.manual_seed(0)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    auto.from_config(config).save_pretrained(folder)
    return folder


def qwen_base(folder):
    """As the real one: it says that it does not chat, and its rows for ChatML's tokens are blank."""
    from safetensors.torch import save_file

    shutil.copytree(checkpoint("qwen-7b"), folder)
    _, tokenizer, _ = lmkin.get_model_tokenizer(folder, load_model=False)
    rows = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    for shard in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
        for name in tensors.keys() & {"transformer.wte.weight", "lm_head.weight"}:
            tensors[name][rows] = 0
        save_file(tensors, shard, {"format": "pt"})
    # Beyond this length, Qwen's positions differ between training and inference.
    edit_json(folder / "config.json", seq_length=256)
    (folder / "generation_config.json").write_text(
        json.dumps({"chat_format": "raw", "eos_token_id": tokenizer.eos_token_id})
    )
    return folder, rows
