"""Calibrating whole models: every kind, from every entry point, and on the user's data."""

import json
import logging

import gguf
import pytest
import torch
import transformers

import lmkin
from lmkin.calibration.text import given_rows
from lmkin.data.corpus import open_corpus
from lmkin.errors import UsageError
from lmkin.host.resolve import resolve
from lmkin.loading.low_bit import load_quantized
from lmkin.lowbit import AutoModelForCausalLM, runtime_info
from lmkin.modeling.lowbit.experts import LowBitExperts
from lmkin.text import spelling
from lmkin.weights.block_formats import DEFAULT_MIX
from tests.families.current import write_current
from tests.families.modern import write_modern
from tests.lowbit.support import random_ids
from tests.support import ROOT, checkpoint, write_llama

SIZES = {"vocab_size": 608, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL = {**SIZES, "intermediate_size": 64, "max_position_embeddings": 64, "initializer_range": 0.1}
STOCK = {
    "gpt2": {**SIZES, "n_positions": 64, "initializer_range": 0.1},
    "gpt_neox": SMALL,
    "opt": {**SIZES, "ffn_dim": 80, "max_position_embeddings": 64, "init_std": 0.1},
    "gemma2": {**SMALL, "head_dim": 16, "num_key_value_heads": 2, "sliding_window": 16},
    "mixtral": {**SMALL, "num_key_value_heads": 2, "num_local_experts": 4},
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), max_position_embeddings=64)


def write_stock(folder, kind, edit=lambda model: None, **changes):
    write_llama(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**STOCK.get(kind, SMALL), **changes})
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        edit(model)
    model.save_pretrained(folder)
    return folder


def quantized(folder, low_bit="sym_int4", **options):
    return AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit=low_bit, **options)


@torch.no_grad()
def divergence(model, folder):
    ids = random_ids(24, 48, seed=5)
    wanted = lmkin.get_model_tokenizer(folder, "float32", device_map="cpu")[0](ids).logits.log_softmax(-1)
    return (wanted.exp() * (wanted - model(ids).logits.log_softmax(-1))).sum(-1).mean()


def blocks_in(path):
    return {one.name: (one.tensor_type.name, one.data.tobytes()) for one in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("kind", STOCK)
def test_any_causal_model_comes_closer_to_the_float_one(kind, tmp_path):
    folder = write_stock(tmp_path, kind)
    assert divergence(quantized(folder, calibrate=True), folder) < 0.9 * divergence(quantized(folder), folder)


@pytest.mark.parametrize("variant", ["baichuan2-13b", "chatglm2-6b", "qwen-7b", "chatglm-6b"])
def test_the_families_calibrate(variant):
    folder = checkpoint(variant)
    calibrated, plain = quantized(folder, calibrate=True), quantized(folder)
    exact, tokenizer, _ = lmkin.get_model_tokenizer(folder, "float32", device_map="cpu")
    lines = [line.strip() for line in (ROOT / "LICENSE").read_text().splitlines() if len(line) > 60][:40]

    @torch.no_grad()
    def logits(model):
        return torch.cat([model(torch.tensor([tokenizer(line).input_ids])).logits[0] for line in lines])

    wanted = logits(exact)
    assert (logits(calibrated) - wanted).norm() < (logits(plain) - wanted).norm()
    assert runtime_info(calibrated).path == runtime_info(plain).path


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_small", "gpt_oss", "granite4_moe", "lfm2"])
def test_recurrences_wrappers_and_shared_keys_calibrate_by_default(family, tmp_path, monkeypatch):
    write_current(folder := tmp_path / "float", family, decisive=True)
    monkeypatch.setattr("lmkin.calibration.work._USUAL_TOKENS", 1024)
    saved = lmkin.quantize(folder, tmp_path / "saved").folder
    calibrated, plain = lmkin.get_model_tokenizer(saved)[0], load_quantized(resolve(folder), DEFAULT_MIX)
    assert calibrated.get_memory_footprint() <= plain.get_memory_footprint()
    assert divergence(calibrated, folder) < 0.9 * divergence(plain, folder)


@pytest.mark.parametrize("is_fast", [True, False])
def test_it_works_with_and_without_bfloat16(is_fast, llama, monkeypatch):
    monkeypatch.setattr("lmkin.calibration.metric.has_fast_bfloat16", lambda: is_fast)
    calibrated = quantized(llama, "iq4_nl", calibrate=True, modules_to_not_convert=["up_proj"], torch_dtype="bfloat16")
    assert divergence(calibrated, llama) < 0.9 * divergence(quantized(llama, modules_to_not_convert="up_proj"), llama)


def test_an_expert_that_no_token_reaches_keeps_its_plain_blocks(tmp_path):
    def starve(model):
        # With one expert for each token, a row between two others never has the highest score.
        for block in model.model.layers:
            block.mlp.gate.weight[3] = block.mlp.gate.weight[:2].mean(0)

    folder = write_stock(tmp_path, "mixtral", starve, num_experts_per_tok=1)
    calibrated, plain = (
        next(one for one in quantized(folder, calibrate=wanted).modules() if isinstance(one, LowBitExperts)).matrices()
        for wanted in (True, False)
    )
    same = [[calibrated[e][part].floats().equal(plain[e][part].floats()) for part in range(3)] for e in range(4)]
    assert same == [[False] * 3] * 3 + [[True] * 3]


def test_the_folder_and_the_gguf_file_hold_the_same_blocks_whatever_the_global_seed(llama, run_cli, tmp_path):
    options = "--low-bit", "iq4_nl", "--calibrate"
    status, out, err = run_cli("quantize", llama, tmp_path / "folder", *options)
    assert (status, out.startswith("Wrote"), "Calibrating" in err) == (0, True, True)
    state = torch.manual_seed(123).get_state()
    assert run_cli("export", llama, tmp_path / "direct.gguf", "--to", "gguf", *options)[0] == 0
    assert torch.get_rng_state().equal(state)
    lmkin.export_model(tmp_path / "folder", tmp_path / "saved.gguf", "gguf")
    lmkin.export_model(llama, tmp_path / "plain.gguf", "gguf", low_bit="iq4_nl")
    direct, plain = blocks_in(tmp_path / "direct.gguf"), blocks_in(tmp_path / "plain.gguf")
    saved, packed = blocks_in(tmp_path / "saved.gguf"), [name for name in plain if plain[name][0] == "IQ4_NL"]
    assert len(packed) == 15
    assert all(saved[name] == direct[name] != plain[name] for name in packed)
    assert {name: one[0] for name, one in direct.items()} == {name: one[0] for name, one in plain.items()}
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma3_text"])
def test_a_gguf_file_keeps_the_gain_at_the_same_size(family, tmp_path):
    write_modern(folder := tmp_path / "float", family)
    (text := tmp_path / "text.txt").write_text(json.__doc__[:2000])
    calibrated, plain = (
        lmkin.export_model(folder, tmp_path / f"{wanted}.gguf", "gguf", low_bit="iq4_nl", calibrate=wanted)[0]
        for wanted in (True, False)
    )
    assert calibrated.stat().st_size <= plain.stat().st_size
    kl = [lmkin.evaluate(file, text, reference=folder)["kl"] for file in (calibrated, plain)]
    assert kl[0] < 0.85 * kl[1]


@pytest.mark.parametrize("head_is_sturdy", [True, False])
def test_a_tied_embedding_gives_bits_to_the_layers_only_where_that_pays(head_is_sturdy, tmp_path):
    def shape(model):
        for block in () if head_is_sturdy else model.model.layers:  # Then the layers hardly matter.
            block.self_attn.o_proj.weight *= 0.003
            block.mlp.down_proj.weight *= 0.003

    folder = write_stock(tmp_path / "float", "llama", shape, tie_word_embeddings=True, initializer_range=0.2)
    quantized(folder, calibrate=True).save_low_bit(tmp_path / "saved")
    calibrated, plain = AutoModelForCausalLM.load_low_bit(tmp_path / "saved"), quantized(folder)
    assert (calibrated.lm_head.matrix.form.bits < 8) == head_is_sturdy
    assert calibrated.lm_head.weight is calibrated.model.embed_tokens.weight
    assert 0.97 < calibrated.get_memory_footprint() / plain.get_memory_footprint() <= 1
    assert divergence(calibrated, folder) < (0.6 * divergence(plain, folder) if head_is_sturdy else 1e-5)
    assert runtime_info(calibrated).reason is None


@pytest.mark.parametrize("name", ["notes.txt", "texts.jsonl", "chats.csv"])
def test_the_users_data_is_drawn_from_all_over_the_file(name, llama, tmp_path):
    lines = [f"the {'cat' if number < 2000 else 'dog'} sat on a mat" for number in range(4000)]
    content = {
        "notes.txt": lines,
        "texts.jsonl": [json.dumps({"text": line}) for line in lines],
        "chats.csv": ["prompt,completion", *(f"{line},yes" for line in lines)],
    }
    (tmp_path / name).write_text("\r\n".join(content[name]), encoding="utf-8-sig")
    tokenizer = lmkin.get_model_tokenizer(llama, load_model=False)[1]
    ids = torch.tensor(given_rows(open_corpus(tmp_path / name), resolve(llama), tokenizer, 16, 64))
    assert ids.shape == (16, 64)
    assert (ids[:, 0] == tokenizer.bos_token_id).all()
    text = tokenizer.decode(ids.flatten())
    assert min(text.count("cat"), text.count("dog")) > 5


@pytest.mark.parametrize("shape", ["text", "messages"])
def test_little_more_of_long_documents_is_tokenised_than_is_used(shape, llama, tmp_path, monkeypatch):
    text = "the cat sat on a mat. " * 10_000
    value = text if shape == "text" else [{"role": role, "content": text} for role in ("user", "assistant")]
    (tmp_path / "long.jsonl").write_text(f"{json.dumps({shape: value})}\n" * 8)
    tokenizer, lengths = lmkin.get_model_tokenizer(llama, load_model=False)[1], []
    encode = spelling._encode_start
    monkeypatch.setattr(spelling, "_encode_start", lambda *given: lengths.append(len(given[1])) or encode(*given))
    assert len(given_rows(open_corpus(tmp_path / "long.jsonl"), resolve(llama), tokenizer, 16, 64)) == 16
    assert 1000 < sum(lengths) < 16 * 64 * 10


def test_the_model_fills_up_a_short_text(llama, tmp_path, caplog):
    (tmp_path / "short.txt").write_text("the cat sat on a mat")
    with caplog.at_level(logging.INFO, "lmkin"):
        calibrated = quantized(llama, calibration_data=tmp_path / "short.txt")
    assert "the model writes the rest" in caplog.text
    assert divergence(calibrated, llama) < 0.9 * divergence(quantized(llama), llama)


def test_mistakes_are_refused_before_any_work(llama, run_cli, tmp_path):
    (tmp_path / "empty.txt").write_text(" \n")
    quantized(llama).save_low_bit(tmp_path / "packed")
    out = tmp_path / "out"
    for arguments, cause in [
        (("quantize", "no/such-model", out, "--calibration-data", tmp_path / "empty.txt"), "holds no text"),
        (("quantize", "no/such-model", out, "--calibration-data", tmp_path / "absent.txt"), "absent.txt"),
        (("quantize", tmp_path / "packed", out, "--calibrate"), "needs the float weights"),
        (("export", llama, out, "--to", "transformers", "--calibrate"), "--to gguf"),
        (("quantize", "no/such-model", out, "--size", "big"), "the size 'big'"),
        (("quantize", "no/such-model", out, "--size", "1GB", "--low-bit", "q4_0"), "Leave one of them out"),
        (("quantize", tmp_path / "packed", out, "--size", "1GB"), "needs the float weights"),
    ]:
        status, _, err = run_cli(*arguments)
        assert (status, cause in err, out.exists()) == (1, True, False)
    with pytest.raises(UsageError, match="needs a type"):
        AutoModelForCausalLM.from_pretrained(llama, calibrate=True)
    with pytest.raises(UsageError, match="Only causal"):
        lmkin.lowbit.AutoModel.from_pretrained(llama, load_in_4bit=True, calibrate=True)
