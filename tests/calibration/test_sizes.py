"""The default, named mixes and --size: what each tensor gets, what it all takes, and going on after a kill."""

import json
import logging
import re
import shutil
from functools import partial

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

import lmkin
from lmkin.calibration import sweep
from lmkin.calibration.losses import Probe
from lmkin.calibration.metric import Metric
from lmkin.calibration.rounding import round_rows
from lmkin.calibration.sources import float_product, standing_in
from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import UsageError
from lmkin.host.resolve import resolve
from lmkin.loading.low_bit import load_quantized
from lmkin.weights.block_formats import FORMATS, HELD_FORMATS
from lmkin.weights.blocks import dequantize
from lmkin.weights.folder import open_weights
from lmkin.weights.roles import DecoderWeights
from tests.export.llama_cpp import run_llama_cpp, serve
from tests.families.current import write_current, write_mxfp4
from tests.lowbit.support import random_ids
from tests.support import read, write_llama

WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05, "max_position_embeddings": 32}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for the K types."""
    return write_llama(tmp_path_factory.mktemp("wide"), **WIDE)


def on_disk(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def types_in(path):
    if path.is_dir():
        return {name: one["type"] for name, one in json.loads(Checkpoint(path).metadata["lmkin_low_bit"]).items()}
    return {one.name: one.tensor_type.name for one in gguf.GGUFReader(path).tensors}


def test_no_flags_calibrate_and_say_what_was_lost(wide, run_cli, tmp_path):
    status, out, err = run_cli("quantize", wide, tmp_path / "best")
    assert status == 0 and re.search(r"about \d+:\d\d left", err.partition("Measuring")[0])
    size, kl, agreement = map(float, re.search(r"([\d.]+) MB\nKL ([\d.]+), top-1 agreement ([\d.]+)%", out).groups())
    assert size == pytest.approx(on_disk(tmp_path / "best") / 1e6, abs=0.15)
    assert 4.4 < 8 * (tmp_path / "best/model.safetensors").stat().st_size / (2 * 608 * 256 + 12 * 256 * 256) < 5
    (text := tmp_path / "text.txt").write_text(json.__doc__[:1500])
    found = lmkin.evaluate(tmp_path / "best", text, reference=wide)
    assert 0.6 < kl / found["kl"] < 1.6 and agreement / 100 == pytest.approx(found["top1_agreement"], abs=0.15)
    assert not list(tmp_path.glob(".*"))


def test_without_a_tokenizer_the_default_is_the_best_plain_type(tmp_path):
    for file in (folder := write_llama(tmp_path / "float")).glob("tokenizer*"):
        file.unlink()
    result = lmkin.quantize(folder, tmp_path / "out")
    assert (set(types_in(result.folder).values()), result.fidelity) == ({"iq4_nl"}, None)
    with pytest.raises(UsageError, match="needs the model's tokenizer"):
        lmkin.quantize(folder, tmp_path / "sized", size="1GB")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["float", "out"]


@pytest.mark.parametrize("job", ["quantize", "export"])
def test_the_smallest_size_that_a_refusal_names_is_met_and_more_bytes_lose_less(job, wide, tmp_path):
    def write(size):
        (place := tmp_path / str(size)).mkdir()
        if job == "export":
            return lmkin.export_model(wide, place / "a.gguf", "gguf", size=size).fidelity, on_disk(place)
        return lmkin.quantize(wide, place, size=size).fidelity, on_disk(place)

    with pytest.raises(UsageError, match="cannot fit in 100kB") as refusal:
        write("100kB")
    assert not list((tmp_path / "100kB").iterdir())
    smallest = re.search(r"--size ([\d.]+)kB", str(refusal.value))[1]
    most = [round(float(smallest) * 1000), 650_000, 1_000_000]
    results = [write(f"{smallest}kB"), write("650KB"), write(most[2])]
    assert all(0.97 * limit < size <= limit for (_, size), limit in zip(results, most, strict=True))
    assert results[0][0].kl > 4 * results[1][0].kl > 16 * results[2][0].kl


def test_llama_cpp_runs_a_sized_file_as_lmkin_does(tmp_path):
    # One block, since llama.cpp's rounding of its inputs alone reaches the bound after two.
    folder = write_llama(tmp_path / "float", **WIDE, num_hidden_layers=1)
    file = lmkin.export_model(folder, tmp_path / "a.gguf", "gguf", size="320kB")[0]
    assert set(types_in(file).values()) >= {"IQ3_XXS", "IQ3_S", "IQ4_XS"}
    ids = random_ids(1, 20)
    with serve(file) as peer, torch.no_grad():
        theirs = peer.log_probabilities(ids[0].tolist(), 608, 400)
        ours = lmkin.get_model_tokenizer(file, device_map="cpu")[0](ids).logits[0, -1].float().log_softmax(0)
    assert (theirs - ours).abs().max() < 0.1 * ours.std()


def test_llama_cpps_names_give_its_types_and_no_more_error(tmp_path):
    shape = {**WIDE, "num_hidden_layers": 4, "num_attention_heads": 8}
    folder = write_llama(tmp_path / "float", **shape)
    floats = lmkin.export_model(folder, tmp_path / "f16.gguf", "gguf")[0]

    def values(path):
        return torch.cat([torch.tensor(gguf.dequantize(one.data, one.tensor_type)).flatten() for one in tensors(path)])

    def tensors(path):
        return sorted(gguf.GGUFReader(path).tensors, key=lambda one: one.name)

    for name in ("Q2_K", "Q3_K_M", "iq4_xs", "q4_k"):
        run_llama_cpp("llama-quantize", floats, theirs := tmp_path / "theirs.gguf", name, 1)
        ours = lmkin.export_model(folder, tmp_path / "ours.gguf", "gguf", low_bit=name, overwrite=True)[0]
        assert types_in(ours) == types_in(theirs)
        assert (values(ours) - values(floats)).norm() <= (values(theirs) - values(floats)).norm()


def test_a_mix_is_the_same_in_a_folder_and_on_loading_and_narrow_rows_take_blocks_of_32(tmp_path):
    folder = write_llama(tmp_path / "float", **WIDE | {"intermediate_size": 96})
    saved = lmkin.quantize(folder, tmp_path / "saved", low_bit="Q4_K_M").folder
    types = {name.removeprefix("model.layers.").removesuffix(".weight"): one for name, one in types_in(saved).items()}
    assert [types[f"{block}.mlp.down_proj"] for block in range(2)] == ["sym_int5", "sym_int8"]
    assert [types[f"{block}.self_attn.v_proj"] for block in range(2)] == ["q4_k", "q6_k"]
    assert read(saved / "config.json")["lmkin_low_bit"] == {"format_version": 2, "type": "q4_k_m", "dtype": "float32"}
    (text := tmp_path / "text.txt").write_text(json.__doc__[:300])
    assert lmkin.evaluate(saved, text) == lmkin.evaluate(folder, text, low_bit="q4_k_m")


@torch.no_grad()
def test_the_measured_loss_is_the_divergence_that_a_matrix_adds(tmp_path):
    sources, form, ids = [], FORMATS["sym_int5"], random_ids(32, 32)
    model = load_quantized(resolve(write_llama(tmp_path, initializer_range=0.1)), form, unfilled=sources)
    probe = Probe(model, dict.fromkeys(sources, 1.0))
    probe.run(ids, lambda _: None)
    losses = probe.losses({source.group: [form, FORMATS["sym_int8"]] for source in sources}, lambda _: None)

    def log_chances(rounded):
        def multiply(source, inputs, bias):
            if source is not rounded:
                return float_product(source, inputs, bias)
            return (
                inputs @ torch.from_numpy(dequantize(round_rows(source.rows.floats(), Metric(inputs), form)[0], form)).T
            )

        with standing_in(sources, multiply):
            return model(input_ids=ids, use_cache=False).logits.log_softmax(-1)

    wanted = log_chances(None)
    added = torch.stack([(wanted.exp() * (wanted - log_chances(one))).sum(-1).mean() for one in sources])
    ratios = (torch.tensor([losses[source.group][0] for source in sources]) / added).log2()
    assert added.max() > 10 * added.min() and ratios.abs().max() < 1.5 and ratios.mean().abs() < 0.4


def test_a_layer_with_one_huge_input_takes_a_type_whose_inputs_llama_cpp_rounds_finely(wide, tmp_path):
    tensors = load_file((folder := shutil.copytree(wide, tmp_path / "float")) / "model.safetensors")
    tensors["model.layers.1.post_attention_layernorm.weight"][7] *= 100
    for name in ("gate", "up"):
        tensors[f"model.layers.1.mlp.{name}_proj.weight"][:, 7] = 0
    save_file(tensors, folder / "model.safetensors")
    types = types_in(lmkin.export_model(folder, tmp_path / "a.gguf", "gguf", size="700kB")[0])
    sizes = {name: gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0] for name, kind in types.items()}
    assert [sizes[f"blk.{block}.ffn_{name}.weight"] for block in (0, 1) for name in ("gate", "up")] == [
        256,
        256,
        32,
        32,
    ]


@torch.no_grad()
def test_what_only_the_first_token_needs_costs_no_bytes(tmp_path):
    def loss(with_sink):
        sources = []
        model = load_quantized(resolve(write_llama(tmp_path)), FORMATS["sym_int4"], unfilled=sources)
        layer, ids = "model.layers.0.mlp.up_proj", random_ids(24, 32)
        ids[:, 0] = 1

        def amplify(module, arguments, output):
            """Changes no value, but makes row 5 count for a hundred times as much at the first token."""
            factors = torch.ones_like(output)
            factors[:, 0, 5] = 100 if with_sink else 1
            output.register_hook(lambda gradient: gradient * factors)

        model.get_submodule(layer).register_forward_hook(amplify)
        (probe := Probe(model, dict.fromkeys(sources, 1.0))).run(ids, lambda _: None)
        weights = probe._uses[next(one for one in sources if one.group == layer)].weights
        return float(weights.sum()), probe.losses({layer: [FORMATS["sym_int4"]] * 2}, lambda _: None)[layer][0]

    (plain_weight, plain_loss), (sink_weight, sink_loss) = loss(False), loss(True)
    assert sink_weight > 5 * plain_weight and sink_loss < 1.3 * plain_loss


@torch.no_grad()
def test_more_text_is_expected_to_shrink_the_loss_from_weights_but_not_that_from_rounded_inputs(tmp_path):
    sources, layer, ids = [], "model.layers.0.mlp.up_proj", random_ids(6, 32)
    forms = [HELD_FORMATS["q2_k"], HELD_FORMATS["q6_k"]]
    model = load_quantized(resolve(write_llama(tmp_path, **WIDE)), FORMATS["sym_int8"], unfilled=sources)

    def losses(**more):
        (probe := Probe(model, dict.fromkeys(sources, 1.0), **more)).run(ids, lambda _: None)
        return torch.tensor(probe.losses({layer: forms}, lambda _: None)[layer])

    coarse, fine = losses(more_text=10) / losses()
    assert 0.7 < coarse < 0.75 and coarse + 0.01 < fine < 1


@torch.no_grad()
def test_no_layer_takes_a_type_whose_sums_of_inputs_would_overflow_in_llama_cpp(tmp_path):
    tensors = load_file((folder := write_llama(tmp_path)) / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"] *= 1000
    save_file(tensors, folder / "model.safetensors")
    sources, forms = [], [FORMATS["sym_int4"], FORMATS["asym_int5"]]
    model = load_quantized(resolve(folder), forms[0], unfilled=sources)
    (probe := Probe(model, dict.fromkeys(sources, 1.0))).run(random_ids(6, 32), lambda _: None)
    losses = probe.losses({source.group: forms for source in sources}, lambda _: None)
    assert [name for name, (narrow, wide) in losses.items() if wide > narrow] == ["model.layers.1.mlp.down_proj"]


@pytest.mark.parametrize("from_gguf", [False, True])
def test_it_goes_on_after_a_kill_and_gives_the_same_file(
    from_gguf, wide, tmp_path_factory, tmp_path, monkeypatch, caplog
):
    if from_gguf:
        wide = lmkin.export_model(wide, tmp_path_factory.mktemp("source") / "f16.gguf", "gguf")[0]
    whole = lmkin.quantize(wide, tmp_path / "whole")
    rounded, done, last = sweep._rounded, [], 9

    def counting(*arguments):
        if len(done) == last:
            raise KeyboardInterrupt
        done.append(arguments[0].group)
        return rounded(*arguments)

    monkeypatch.setattr(sweep, "_rounded", counting)
    with pytest.raises(KeyboardInterrupt):
        lmkin.quantize(wide, tmp_path / "out")
    last = None
    with caplog.at_level(logging.INFO, "lmkin"):
        resumed = lmkin.quantize(wide, tmp_path / "out")
    assert "Going on" in caplog.text and "Writing" not in caplog.text and "Measuring" not in caplog.text
    assert len(done) == len(set(done)) == 15
    assert (resumed.folder / "model.safetensors").read_bytes() == (whole.folder / "model.safetensors").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "whole"]

    done, last = [], 3
    with pytest.raises(KeyboardInterrupt):
        lmkin.quantize(wide, tmp_path / "other")
    done, last = [], None
    lmkin.quantize(wide, tmp_path / "other", size="500kB")
    assert len(done) == 15  # What was kept for another size is of no use.


@pytest.mark.parametrize("name", ["folder", "file.gguf"])
def test_a_model_that_is_published_in_mxfp4_is_calibrated_around_its_experts(name, tmp_path):
    model, out = write_mxfp4(write_current(tmp_path / "floats", "gpt_oss"), tmp_path / "packed"), tmp_path / name
    write = partial(lmkin.export_model, to="gguf") if out.suffix else lmkin.quantize
    with pytest.raises(UsageError, match="smallest") as refusal:
        write(model, out, size="1kB")
    most = int(1000 * float(re.search(r"--size ([\d.]+)kB", str(refusal.value))[1])) + 10_000
    write(model, out, size=most)
    assert (out.stat().st_size if out.suffix else on_disk(out)) <= most
    found, wanted = (DecoderWeights(open_weights(one), one.architecture) for one in map(resolve, (out, model)))
    assert found.blocks[1]["q.weight"].form and found.blocks[1]["up.5.weight"].form.ggml_name == "MXFP4"
    assert torch.equal(found.blocks[1]["up.5.weight"].floats(), wanted.blocks[1]["up.5.weight"].floats())


@pytest.mark.parametrize("command", [["quantize"], ["export", "--to", "transformers"]])
def test_no_folder_is_named_like_a_gguf_file(command, wide, run_cli, tmp_path):
    status, _, err = run_cli(*command, wide, tmp_path / "model.GGUF")
    assert status == 1 and "--to gguf" in err and not any(tmp_path.iterdir())
