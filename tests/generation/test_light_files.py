"""A tokenizer that opens without transformers gives the ids of the one that opens with it."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from lmkin.checkpoints.jsonfile import write_json
from lmkin.host.resolve import resolve
from lmkin.text.encoding import encode_text
from lmkin.text.light_tokenizer import LightTokenizer
from lmkin.text.loading import load_tokenizer
from tests.families import current, modern
from tests.support import ALL_VARIANTS, SMOLLM, checkpoint

TEXTS = ["Hello there", " it's 12345.\n\n  x", "a<s> b</s>c <|im_end|>\nd<eos> <tool>e", "cafe\u0301 你好 🙂", ""]
SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|im_end|>", "<pad>", "<eos>", "<bos>", "<mask>"]
CLASSES = ["PreTrainedTokenizerFast", "LlamaTokenizerFast", "GemmaTokenizer", "Qwen2Tokenizer", "GPT2Tokenizer"]
CONFIGS = {config["model_type"]: config for config in (modern.CONFIGS | current.CONFIGS).values()}
CONFIGS |= {
    changes["model_type"]: current.CONFIGS[name] | changes
    for name, changes in current.VARIANTS
    if "model_type" in changes
}


def assert_light_and_the_same(model):
    resolved = resolve(model, weights=False)
    light, full = load_tokenizer(resolved, light_from=resolved), load_tokenizer(resolved)
    assert isinstance(light, LightTokenizer)
    assert (light.chat_template, light.special_tokens_map) == (full.chat_template, full.special_tokens_map)
    for text in TEXTS:
        assert encode_text(light, text) == encode_text(full, text)
        assert (ids := light.backend_tokenizer.encode(text).ids) == full.encode(text)
        assert light.backend_tokenizer.decode(ids) == full.backend_tokenizer.decode(ids)


def write_tokenizer(folder, name, *, in_bytes, listed):
    backend = Tokenizer(models.BPE(byte_fallback=not in_bytes))
    if in_bytes:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.train_from_iterator(TEXTS * 3, trainers.BpeTrainer(special_tokens=SPECIAL, show_progress=False))
    backend.add_tokens(["<tool>"])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.enable_truncation(3)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": name, "eos_token": "<|im_end|>", "add_bos_token": False, "legacy": listed}
    if listed:
        added = json.loads(backend.to_str())["added_tokens"]
        settings["added_tokens_decoder"] = {one.pop("id"): one | {"rstrip": one["content"] == "</s>"} for one in added}
        settings["chat_template"] = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    else:
        write_json(folder / "special_tokens_map.json", {"eos_token": {"content": "</s>"}, "pad_token": "<pad>"})
    write_json(folder / "tokenizer_config.json", settings)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("name", CLASSES)
def test_each_of_transformers_classes(tmp_path, name, listed):
    write_json(tmp_path / "config.json", CONFIGS["llama"])
    for in_bytes in (False, True):
        write_tokenizer(tmp_path, name, in_bytes=in_bytes, listed=listed)
        assert_light_and_the_same(tmp_path)


@pytest.mark.parametrize("model_type", CONFIGS)
def test_each_model_type_gets_the_class_that_transformers_gives_it(tmp_path, model_type):
    write_json(tmp_path / "config.json", CONFIGS[model_type])
    for name in ("PreTrainedTokenizerFast", "LlamaTokenizer"):
        write_tokenizer(tmp_path, name, in_bytes=False, listed=True)
        assert_light_and_the_same(tmp_path)


@pytest.mark.parametrize("variant", [one for one in ALL_VARIANTS if one != "chatglm-6b"])
def test_each_vendors_vocabulary(variant):
    assert_light_and_the_same(checkpoint(variant))


@pytest.mark.real_model
@pytest.mark.parametrize("model", [SMOLLM, "ibm-granite/granite-4.0-350m"])
def test_real_tokenizers(model):
    assert_light_and_the_same(model)


def test_an_unknown_class_is_left_to_transformers(tmp_path):
    write_json(tmp_path / "config.json", CONFIGS["llama"])
    write_tokenizer(tmp_path, "GPTNeoXTokenizer", in_bytes=True, listed=True)
    assert not isinstance(load_tokenizer(resolve(tmp_path), light_from=resolve(tmp_path)), LightTokenizer)
