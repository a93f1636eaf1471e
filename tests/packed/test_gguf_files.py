"""GGUF files that llama.cpp's own programs wrote, and broken ones."""

import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import time
from contextlib import suppress

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lmkin
from lmkin import lowbit
from lmkin.errors import CheckpointError, LmkinError, UsageError
from lmkin.host.resolve import resolve
from lmkin.weights.blocks import dequantize
from lmkin.weights.folder import open_weights
from lmkin.weights.ggml_types import ggml_matrix
from tests.export.llama_cpp import run_llama_cpp, serve
from tests.packed.support import TEXTS, load, logits_of, rewritten
from tests.support import SMOLLM, write_llama

IDS = list(range(40, 60))


@pytest.mark.parametrize(
    ("kind", "low_bit"),
    [
        ("Q4_K_M", "q4_k"),
        ("Q5_K_M", "q5_k"),
        ("Q6_K", "q6_k"),
        ("IQ4_XS", "iq4_xs"),
        ("Q3_K_S", "q3_k"),
    ],
)
def test_llama_cpps_logits(gguf_of, kind, low_bit):
    """Both llama.cpp and the fast path round each layer's inputs to 8 bits, which the exact model does not."""
    with serve(gguf_of(kind)) as llama:
        theirs = llama.log_probabilities(IDS, 608, 300)
    model = lowbit.AutoModelForCausalLM.from_pretrained(gguf_of(kind))
    with torch.no_grad():
        fast = model(torch.tensor([IDS])).logits[0, -1]
    exact = logits_of(gguf_of(kind), ids=IDS)[-1]
    assert (exact - theirs).std() < 0.03 * exact.std() and (exact - fast).std() < 0.03 * exact.std()
    info = lowbit.runtime_info(model)
    assert (info.low_bit, info.native_passes) == (low_bit, 1)


def test_the_values_of_the_gguf_package_in_the_size_of_the_file(gguf_of, tmp_path):
    def unpack(tensors):
        tensors |= {name: gguf.dequantize(*one) for name, one in tensors.items() if isinstance(one, tuple)}

    file = gguf_of("Q4_K_M")
    floats = rewritten(file, tmp_path / "floats.gguf", edit=unpack)
    torch.testing.assert_close(logits_of(file), logits_of(floats), atol=1e-4, rtol=0)
    assert 0.9 < load(file).get_memory_footprint() / file.stat().st_size < 1.0
    assert lowbit.AutoModelForCausalLM.from_pretrained(file).get_memory_footprint() < 1.05 * file.stat().st_size


def _unpacks(kind):
    with suppress(NotImplementedError):
        return gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind) is not None


@pytest.mark.parametrize(
    "kind", [k for k, (n, _) in gguf.GGML_QUANT_SIZES.items() if n > 1 and _unpacks(k)], ids=lambda k: k.name
)
@settings(max_examples=10)
@given(seed=st.integers(0, 2**32 - 1))
def test_random_bytes_of_every_type(kind, seed):
    size = gguf.GGML_QUANT_SIZES[kind][1]
    stored = np.random.default_rng(seed).integers(256, size=(400, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = abs(gguf.dequantize(stored, kind)).max(axis=1)
        halves = abs(np.hstack([stored[:, :4], stored[:, -2:]]).view(np.float16))
    # Blocks whose scales, and the products of those, are normal numbers in float16.
    is_usual = (halves[:, [2] if kind.name == "Q6_K" else [0, 1]] > 1e-3).all(axis=1) & (peaks < 1e4)
    stored = stored[is_usual][:6].reshape(3, -1)
    values, tensor = (
        gguf.dequantize(stored, kind),
        ggml_matrix("a", kind.name, stored.shape, lambda r: stored[r or slice(3)]),
    )
    assert (tensor.array() == values).all() and tensor.shape == values.shape
    assert tensor.form.ggml_name == kind.name or kind.name.startswith(("IQ1", "TQ", "NVFP4", "Q1"))
    for form in tensor.packing.holders:
        assert (dequantize(tensor.exact_blocks(form, None), form) == values).all()


def test_a_type_that_is_left_over_says_its_true_memory_first(gguf_of, tmp_path, caplog):
    def ternary(tensors):
        kind = gguf.GGMLQuantizationType.TQ2_0
        tensors |= {
            name: (gguf.quantize(one.astype("float32"), kind), kind) for name, one in tensors.items() if one.ndim > 1
        }

    model = lowbit.AutoModelForCausalLM.from_pretrained(rewritten(gguf_of("F16"), tmp_path / "t.gguf", edit=ternary))
    stated = float(re.search(r"TQ2_0.* takes (\S+) GB", caplog.text)[1])
    assert stated * 1e9 == pytest.approx(model.get_memory_footprint(), rel=0.02)


def test_a_split_file_by_any_of_its_parts_or_its_folder(gguf_of, tmp_path, run_cli):
    run_llama_cpp("llama-gguf-split", "--split-max-tensors", 8, gguf_of("Q4_K_M"), tmp_path / "part")
    first, second, third = sorted(tmp_path.iterdir())
    for source in (first, second, tmp_path):
        assert torch.equal(logits_of(source), logits_of(gguf_of("Q4_K_M")))
    assert lmkin.get_model_tokenizer(tmp_path, load_model=False, gguf_file=first.name)[1].chat_template
    size = sum(part.stat().st_size for part in (first, second, third))
    assert f"{size / 1e9:.3g} GB" in run_cli("info", second)[1]
    third.unlink()
    with pytest.raises(CheckpointError, match=f"{third.name} is not there"):
        resolve(first)
    with pytest.raises(CheckpointError, match="one of 3 parts"):
        resolve(first.rename(tmp_path / "renamed.gguf"))


def test_opening_it_imports_neither_torch_nor_transformers(gguf_of):
    code = f"""
import sys
from lmkin.host.resolve import resolve
from lmkin.weights.folder import open_weights
for tensor in open_weights(resolve({str(gguf_of("Q4_K_M"))!r})).tensors.values():
    assert (tensor.exact_blocks(tensor.form, None) if tensor.form else tensor.array()).size
assert not {{"torch", "transformers"}} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize(
    ("command", "ending", "status"),
    [("chat", None, 0), ("batch", "SIGTERM", -15), ("serve", "SIGINT", 0)],
)
def test_no_way_of_ending_leaves_its_temporary_folder(gguf_of, tmp_path, command, ending, status):
    (scratch := tmp_path / "tmp").mkdir()
    (tmp_path / "in.jsonl").write_text('{"prompt": "Hi"}\n' * 5000)
    arguments = {
        "chat": ["--prompt", "Hi", "--max-new-tokens", "1"],
        "batch": [tmp_path / "in.jsonl", tmp_path / "out.jsonl"],
        "serve": ["--port", "0"],
    }
    line = [sys.executable, "-m", "lmkin", command, gguf_of("F16"), *arguments[command]]
    with subprocess.Popen(line, env=os.environ | {"TMPDIR": str(scratch)}, stderr=subprocess.PIPE) as process:
        if command == "serve":
            assert b"Serving" in process.stderr.readline()
        while ending and process.poll() is None and not any(scratch.glob("*/*.gguf")):
            time.sleep(0.005)
        if ending:
            process.send_signal(getattr(signal, ending))
        assert process.wait(60) == status
    assert not any(scratch.iterdir())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_removes_only_its_own_temporary_folder(gguf_of):
    code = f"""
import multiprocessing, os
from concurrent.futures import ProcessPoolExecutor
from lmkin.host.resolve import resolve
def opened():
    return resolve({str(gguf_of("F16"))!r}).folder
folder = opened()
if os.fork():
    os.wait()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as workers:
        theirs = workers.submit(opened).result()
    assert folder.is_dir() and not theirs.exists()"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.real_model
def test_a_real_model(tmp_path):
    floats = lmkin.export_model(SMOLLM, tmp_path / "model.gguf", "gguf", low_bit="sym_int8")[0]
    ours, original = (lmkin.get_model_tokenizer(source, load_model=False)[1] for source in (floats, SMOLLM))
    assert [ours.encode(text) for text in TEXTS] == [original.encode(text) for text in TEXTS]
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = ours.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    reply = lowbit.AutoModelForCausalLM.from_pretrained(floats).generate(**prompt, max_new_tokens=12, do_sample=False)
    assert "Paris" in ours.decode(reply[0])


def test_sampling_and_stop_tokens_come_from_the_file(gguf_of, tmp_path):
    keys = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "tokenizer.ggml.eot_token_id": 7}
    generation = load(rewritten(gguf_of("F16"), tmp_path / "own.gguf", keys=keys)).generation_config
    assert (generation.temperature, generation.top_k, generation.eos_token_id) == (0.6, 20, [2, 7])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architecture": "mamba"}, "architecture 'mamba'"),
        ({"keys": {"general.type": "adapter"}}, "no language model"),
        ({"own_keys": {"block_count": 2**30}}, "claims 1,073,741,824 blocks"),
        ({"own_keys": {"expert_count": 2**30}}, "expert_count"),
        ({"own_keys": {"embedding_length": 2**30}}, "token_embd"),
        ({"own_keys": {"attention.head_count": 2**30}}, "attention heads"),
        ({"own_keys": {"block_count": 3}}, "lacks blk.2"),
        ({"own_keys": {"block_count": 1}}, "blk.1.*no place"),
        ({"own_keys": {"embedding_length": None}}, "lacks llama.embedding_length"),
        ({"own_keys": {"attention.head_count": "many"}}, "head_count that is not one positive integer"),
        ({"own_keys": {"attention.head_count_kv": 4}}, r"attn_k.weight.*is \[128, 256\], not \[256, 256\]"),
        ({"own_keys": {"rope.scaling.type": "new"}}, "rotary scaling 'new'"),
        ({"own_keys": {"rope.scaling.attn_factor": 2.0}}, "attn_factor"),
        ({"own_keys": {"attention.clamp_kqv": 8.0}}, "attention.clamp_kqv"),
        ({"own_keys": {"attention.causal": False}}, "attention.causal"),
        ({"keys": {"tokenizer.ggml.model": "bert"}}, "kind 'bert'"),
        ({"keys": {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "new"}}, "rule 'new'"),
        ({"keys": {"tokenizer.ggml.eos_token_id": 10**6}}, "eos_token_id"),
        ({"keys": {"tokenizer.ggml.scores": [1.0]}}, "scores"),
    ],
)
def test_what_cannot_be_followed_is_named(gguf_of, tmp_path, changes, named):
    with pytest.raises(LmkinError, match=named):
        load(rewritten(gguf_of("Q4_K_M"), tmp_path / "edited.gguf", **changes))


def test_a_folder_as_it_is_downloaded(gguf_of, tmp_path):
    file = shutil.copyfile(gguf_of("Q4_K_M"), tmp_path / "model-Q4_K_M.gguf")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "model-Q8_0.gguf").write_text("version https://git-lfs.github.com/spec/v1")
    (tmp_path / "._model-Q4_K_M.gguf").write_bytes(bytes(4096))
    shutil.copyfile(file, tmp_path / "mmproj-F16.gguf")
    rewritten(file, tmp_path / "importance.gguf", keys={"general.type": "imatrix"})
    assert resolve(tmp_path).gguf == file
    shutil.copyfile(file, tmp_path / "model-Q5_0.gguf")
    with pytest.raises(UsageError, match=r"Name one: model-Q4_K_M.gguf, model-Q5_0.gguf.$"):
        resolve(tmp_path)
    assert resolve(write_llama(tmp_path)).gguf is None


def _one_key(kind, payload):
    return b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + struct.pack("<I", kind) + payload


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "no GGUF file"),
        (b"version https://git-lfs.github.com", "Git LFS"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**62, 0), "tensors, and the limit"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**62), "keys, and the limit"),
        (_one_key(8, struct.pack("<Q", 2**63)), "truncated"),
        (_one_key(9, struct.pack("<IQ", 8, 2**40)), "items in one array"),
        (_one_key(9, struct.pack("<IQQQ", 8, 2, 2**64 - 1, 0)), "truncated"),
        (_one_key(9, struct.pack("<IQ", 9, 1) * 100), "items of type 9"),
    ],
)
def test_a_broken_header(tmp_path, content, named):
    (tmp_path / "broken.gguf").write_bytes(content)
    with pytest.raises(CheckpointError, match=named):
        resolve(tmp_path / "broken.gguf")


@given(share=st.floats(0, 1))
@settings(max_examples=30)
def test_a_file_that_is_cut_anywhere(gguf_of, tmp_path, share):
    whole = gguf_of("Q4_K_M").read_bytes()
    (tmp_path / "cut.gguf").write_bytes(whole[: 4 + int(share**4 * (len(whole) - 5))])
    with pytest.raises(CheckpointError, match="truncated"):
        resolve(tmp_path / "cut.gguf")


def test_changed_bytes_in_the_header_give_a_model_or_a_message(gguf_of, tmp_path):
    whole, random, refused = gguf_of("Q4_K_M").read_bytes(), np.random.default_rng(0), 0
    end = gguf.GGUFReader(gguf_of("Q4_K_M")).data_offset
    for trial in range(300):
        changed, file = bytearray(whole), tmp_path / f"{trial}.gguf"
        changed[random.choice([random.integers(1000), end - random.integers(1, 2500), random.integers(end)])] = (
            random.integers(256)
        )
        file.write_bytes(changed)
        try:
            open_weights(resolve(file))
        except LmkinError:
            refused += 1
        file.unlink()
    assert 100 < refused < 300


def test_it_is_never_written_over(gguf_of, tmp_path):
    file = shutil.copyfile(gguf_of("F16"), tmp_path / "model.gguf")
    with pytest.raises(UsageError, match="input"):
        lmkin.export_model(file, file, "gguf", low_bit="sym_int4", overwrite=True)
    with pytest.raises(UsageError, match="input"):
        lmkin.export_model(file, tmp_path, "transformers", overwrite=True)
