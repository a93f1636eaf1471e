"""Each Auto class on a real model, through a save and a load."""

import re
import wave

import gguf
import numpy
import pytest
import torch
import transformers

import lmkin
from lmkin.lowbit import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq, runtime_info
from lmkin.modeling.lowbit.layers import LowBitLinear
from tests.lowbit.support import DATA, from_blocks
from tests.support import ROOT, SMOLLM

pytestmark = pytest.mark.real_model


def saved_and_loaded(auto_class, name, folder, low_bit="sym_int4"):
    auto_class.from_pretrained(name, load_in_low_bit=low_bit).save_low_bit(folder)
    model = auto_class.load_low_bit(folder)
    assert all(isinstance(layer, LowBitLinear) for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    return model


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for page in ("low-bit.md", "low-bit-format.md"):
        for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL):
            exec(code, names)
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("Paris", "Madrid", "fast path"))
    assert names["weight"].shape == (576, 1536)


def test_whisper_transcribes(tmp_path):
    model = saved_and_loaded(AutoModelForSpeechSeq2Seq, "openai/whisper-tiny", tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    with wave.open(str(DATA / "speech.wav")) as sound:  # Synthesised with Flite.
        samples = numpy.frombuffer(sound.readframes(sound.getnframes()), numpy.int16) / 32768
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    text = processor.batch_decode(model.generate(features, language="en"), skip_special_tokens=True)[0]
    assert " ".join(re.findall(r"\w+", text.lower())) == "good morning the weather is very nice today"


def test_flan_t5_translates(tmp_path):
    model = saved_and_loaded(AutoModelForSeq2SeqLM, "google/flan-t5-small", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    inputs = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
    text = tokenizer.decode(model.generate(**inputs, max_new_tokens=12)[0], skip_special_tokens=True)
    assert text in ("Das Haus ist wunderbar.", "Das Haus ist schön.")


def test_distilbert_embeds(tmp_path):
    name = "distilbert/distilbert-base-uncased"
    model, tokenizer = saved_and_loaded(AutoModel, name, tmp_path), transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(
        ["A cat sat on the mat.", "Shares fell sharply on Monday morning."], padding=True, return_tensors="pt"
    )
    found, expected = (one(**inputs)[0].mean(dim=1) for one in (model, transformers.AutoModel.from_pretrained(name)))
    assert torch.cosine_similarity(found, expected).min() > 0.97
    assert torch.cosine_similarity(found, expected.flip(0)).max() < 0.8


def test_distilgpt2_generates(tmp_path):
    model = saved_and_loaded(AutoModelForCausalLM, "distilbert/distilgpt2", tmp_path, "sym_int5")
    assert isinstance(model.transformer.h[0].attn.c_attn, LowBitLinear)
    generator = transformers.pipeline(
        "text-generation", model, tokenizer=transformers.AutoTokenizer.from_pretrained(tmp_path)
    )
    text = generator("The President of the United", max_new_tokens=1, do_sample=False)[0]["generated_text"]
    assert text == "The President of the United States"


@torch.no_grad()
def test_smollm_answers_and_diverges_less_than_with_plain_rounding(tmp_path):
    model = saved_and_loaded(AutoModelForCausalLM, SMOLLM, tmp_path)
    original, tokenizer, _ = lmkin.get_model_tokenizer(SMOLLM, "float32")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0])
    assert runtime_info(model).last_refusal is None

    ids = tokenizer(" ".join((ROOT / "LICENSE").read_text().split()), return_tensors="pt").input_ids[:, :256]
    expected = original(ids).logits[0].log_softmax(-1)

    def divergence():
        found = model(ids).logits[0].log_softmax(-1)
        return torch.nn.functional.kl_div(found, expected, log_target=True, reduction="batchmean")

    searched = divergence()
    for path, layer in model.model.named_modules():
        if isinstance(layer, LowBitLinear):
            plain = gguf.quantize(original.model.get_submodule(path).weight.numpy(), gguf.GGMLQuantizationType.Q4_0)
            layer.matrix.data.copy_(from_blocks(torch.from_numpy(plain), "sym_int4", layer.in_features).data)
    assert searched < divergence()
