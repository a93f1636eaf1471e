"""The families whose blocks have more parts than a Llama's, as GGUF files in both directions.

tests/data/converted.json records what llama.cpp's converter made of these checkpoints: its keys, and the tensors that
an export lacks. All its other tensors were equal to the export's.
"""

import functools

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lmkin
from lmkin.engine.opening import open_stepper
from lmkin.engine.step import Feed
from lmkin.errors import UsageError
from lmkin.host.resolve import resolve
from lmkin.weights.block_formats import HELD_FORMATS
from lmkin.weights.blocks import dequantize
from lmkin.weights.folder import open_weights
from lmkin.weights.ggml_types import ggml_matrix
from lmkin.weights.tensor import chosen_columns
from tests.export.llama_cpp import run_llama_cpp
from tests.export.test_modern import IDS, assert_llama_cpp_gives, export, field, quantized
from tests.families.current import CONFIGS, stock_model, write_current, write_mxfp4
from tests.families.test_current_engine import adapted, in_pieces, opened, save_adapter
from tests.packed.support import logits_of, rewritten
from tests.support import ROOT, edit_json, read

CONVERTED = read(ROOT / "tests" / "data" / "converted.json")
FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
# llama.cpp rounds the ends of YaRN's ramp whatever the model does.
ROUNDED_RAMP = {"rope_scaling": CONFIGS["gpt_oss"]["rope_scaling"] | {"truncate": True}}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A checkpoint, its file, and the logits of transformers' class."""

    @functools.cache
    def make(name, variant=""):
        changes = {"": {}, "rounded": ROUNDED_RAMP, "turning": {"position_embedding_type": "rope"}}[variant]
        folder = write_current(tmp_path_factory.mktemp(name) / "model", name, decisive=True, **changes)
        return folder, export(folder), stock_model(folder)(IDS).logits[0]

    return make


def assert_opens_with(file, logits, tolerance=0.003):
    """On transformers' class, and on the engine."""
    stepper, ids = open_stepper(open_weights(resolve(file)), threads=1), IDS[0].tolist()
    fast = torch.from_numpy(stepper.step([Feed(stepper.new_cache("float32"), ids, len(ids))])[0])
    for found in (logits_of(file, ids=ids), fast):
        assert (found - logits).std() < tolerance * logits.std()


@pytest.mark.parametrize("name", [name for name in CONFIGS if name not in ("qwen3_5_text", "gemma4_unified")])
def test_llama_cpp_and_lmkin_compute_from_the_export_what_the_class_does(name, exported):
    _, file, logits = exported(name, "rounded") if name == "gpt_oss" else exported(name)
    assert_llama_cpp_gives(file, logits, 0.005)
    assert_opens_with(file, logits)


@pytest.mark.parametrize("name", ["qwen3_next", "lfm2_moe"])
def test_in_float32_llama_cpp_also_makes_the_close_choices_between_experts(name, tmp_path):
    """In fewer bits, a rounding tips some of them, and those tokens are far off."""
    folder = write_current(tmp_path / "model", name)
    edit_json(folder / "config.json", dtype="float32", lmkin_least_dtype="float32")
    assert_llama_cpp_gives(export(folder), stock_model(folder)(IDS).logits[0], 1e-4, lengths=range(1, 49))


@pytest.mark.parametrize("name", CONVERTED)
def test_the_file_of_llama_cpps_converter_opens(name, exported, tmp_path):
    _, ours, logits = exported(name, "turning") if name == "granite4_moe" else exported(name)
    converted, own = CONVERTED[name], f"{field(ours, 'general.architecture')}."

    def as_converted(tensors):
        for other, shape in converted["other_tensors"].items():
            path = other.split(".")[2]
            parts = [tensors.pop(other.replace(path, part)) for part in FUSED.get(path, ())]
            tensors[other] = np.concatenate(parts, axis=-2) if parts else np.ones(shape, np.float32)
            assert list(tensors[other].shape) == shape

    dropped = {key.removeprefix(own): None for key in gguf.GGUFReader(ours).fields if key.startswith(own)}
    keys = dropped | converted["keys"]
    assert_opens_with(rewritten(ours, tmp_path / "m.gguf", converted["architecture"], keys, edit=as_converted), logits)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_next", "smollm3", "granite4_moe"])
def test_every_row_comes_back_to_its_place_where_an_adapter_expects_it(name, exported):
    folder, file, _ = exported(name)
    source, back = (open_weights(resolve(one)).tensors for one in (folder, file))
    names = resolve(folder).architecture.names
    source = {names.spelled(key).replace("language_model.", ""): one for key, one in source.items()}
    assert back.keys() <= source.keys()
    for key, tensor in back.items():
        np.testing.assert_allclose(tensor.array(), source[key].array(), rtol=1e-3, atol=1e-6, err_msg=key)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_moe", "gemma3", "ministral3", "mistral3", "granite4"])
def test_an_adapter_of_the_checkpoint_runs_on_the_file_and_merges_into_it(name, exported, tmp_path):
    folder, file, _ = exported(name)
    wanted = save_adapter(folder, adapter := tmp_path / "adapter", target_modules="all-linear")(IDS).logits
    found = [stock_model(lmkin.merge_adapter(file, adapter, tmp_path / "merged", dtype="float32").folder)(IDS).logits]
    if name != "mistral3":  # Its file is a plain Mistral's, so peft runs that adapter.
        found.append(in_pieces(stepper := opened(file), adapted(stepper, adapter)))
    assert all((one - wanted).std() < 0.005 * wanted.std() for one in found)


def blocks_of(file):
    return {one.name: one for one in gguf.GGUFReader(file).tensors if one.data.dtype == np.uint8}


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_small", "gpt_oss"])
def test_a_low_bit_folders_blocks_go_over_and_come_back(name, exported, tmp_path):
    folder, _, logits = exported(name)
    file = export(quantized(folder))
    direct = lmkin.export_model(folder, tmp_path / "direct.gguf", "gguf", low_bit="sym_int8")[0]
    again = lmkin.export_model(file, tmp_path / "again.gguf", "gguf")[0]
    found, *others = map(blocks_of, (file, direct, again))
    for other in others:
        assert found and found.keys() == other.keys()
        assert all(np.array_equal(one.data, other[key].data) for key, one in found.items())
    assert_llama_cpp_gives(file, logits, 0.1, lengths=(48,))
    assert_opens_with(file, logits, 0.1)


def test_mxfp4_is_held_as_it_is_in_both_directions(tmp_path):
    source = write_current(tmp_path / "float", "gpt_oss", decisive=True, **ROUNDED_RAMP)
    file = export(write_mxfp4(source, tmp_path / "packed"))
    logits = stock_model(source)(IDS).logits[0]
    kinds = {name: one.tensor_type.name for name, one in blocks_of(file).items()}
    assert kinds == {f"blk.{n}.ffn_{role}_exps.weight": "MXFP4" for n in (0, 1) for role in ("gate", "up", "down")}
    assert_llama_cpp_gives(file, logits, 0.03)
    assert_opens_with(file, logits, 0.1)
    assert open_weights(resolve(file)).form.ggml_name == "MXFP4"


def test_k_blocks_that_span_two_heads_of_the_delta_rule(tmp_path, caplog):
    wide = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    folder = write_current(tmp_path / "model", "qwen3_5_text", **wide)
    run_llama_cpp("llama-quantize", "--tensor-type", "ssm_out=q6_k", export(folder), tmp_path / "k.gguf", "Q8_0", 1)
    held = open_weights(resolve(tmp_path / "k.gguf")).tensors["model.layers.0.linear_attn.out_proj.weight"]
    assert held.form.ggml_name == "Q6_K"
    assert np.array_equal(dequantize(held.exact_blocks(held.form, None), held.form), held.array())
    assert_opens_with(tmp_path / "k.gguf", stock_model(folder)(IDS).logits[0], 0.1)
    assert "rounded" not in caplog.text
    again = lmkin.export_model(tmp_path / "k.gguf", tmp_path / "again.gguf", "gguf")[0]
    assert np.array_equal(*(blocks_of(one)["blk.0.ssm_out.weight"].data for one in (again, tmp_path / "k.gguf")))


@given(st.sampled_from([1, 16, 32, 64]), st.randoms(use_true_random=False))
def test_columns_move_with_their_blocks_or_without_them(run, random):
    form = HELD_FORMATS["sym_int4"]
    blocks = gguf.quantize(np.random.default_rng(0).normal(size=(3, 128)), gguf.GGMLQuantizationType.Q4_0)
    matrix = ggml_matrix("m", "Q4_0", blocks.shape, lambda rows: blocks[rows or slice(None)])
    order = np.arange(128).reshape(-1, run)[random.sample(range(128 // run), 128 // run)].flatten()
    moved, wanted = chosen_columns(matrix, order), matrix.array()[:, order]
    assert np.array_equal(moved.array(), wanted) and torch.equal(moved.floats(), torch.from_numpy(wanted))
    assert np.array_equal(dequantize(moved.exact_blocks(moved.form, None), moved.form), wanted)
    assert moved.form.in_order == form and (run < 32 or not moved.form.order)
    assert np.array_equal(chosen_columns(moved, order.argsort()).exact_blocks(form, None), blocks)


@pytest.mark.parametrize(("name", "title"), [("granite", "Granite"), ("granitemoe", "GraniteMoe")])
def test_granite_with_windows_and_sinks_comes_back(name, title, tmp_path):
    """The tests' llama.cpp is older than this architecture."""
    own = {"model_type": f"{name}_swa", "architectures": [f"{title}SWAForCausalLM"], "shared_intermediate_size": 64}
    folder = write_current(tmp_path / "m", name, decisive=True, sliding_window=16, layer_rope_theta=[0, 1e4], **own)
    file = export(folder)
    assert field(file, "sliding_window_pattern") == [False, True]
    assert_opens_with(file, stock_model(folder)(IDS).logits[0])


def test_a_llama_mixture_with_biases_opens(tmp_path):
    plain = {"embedding_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0, "attention_bias": True}
    folder = write_current(tmp_path / "model", "granitemoe", decisive=True, attention_multiplier=0.25, **plain)
    scales = dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale", "attention.scale"))
    file, logits = rewritten(export(folder), tmp_path / "m.gguf", "llama", scales), stock_model(folder)(IDS).logits[0]
    assert_llama_cpp_gives(file, logits, 0.005, lengths=(48,))
    assert_opens_with(file, logits)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen3_5_text", {"linear_value_head_dim": 64}, "linear_value_head_dim"),
        ("qwen3_5_text", {"layer_types": ["full_attention"] + ["linear_attention"] * 3}, "even intervals"),
        ("qwen3_next", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_next", {"mlp_only_layers": [1]}, "lacks dense_blocks"),
        ("gemma4_small", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt_oss", {"layer_types": ["full_attention", "sliding_attention"]}, "even intervals"),
        ("lfm2", {"conv_bias": True}, "lacks conv_bias"),
        ("lfm2_moe", {"routed_scaling_factor": 2.0}, "lacks routed_scale"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}, "no_rope_layers"),
        ("olmo3", {"rope_theta": 1000.0}, "rope_theta"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(name, changes, cause, tmp_path):
    with pytest.raises(lmkin.LmkinError, match=cause):
        export(write_current(tmp_path / "model", name, **changes))


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("qwen3_5", {"ssm.state_size": None}, "ssm.state_size"),
        ("qwen3_5", {"ssm.group_count": 0}, "linear_num_key_heads|positive"),
        ("qwen3_5", {"nextn_predict_layers": 9}, "nextn_predict_layers"),
        ("gemma4_small", {"attention.sliding_window_pattern": [True]}, "sliding_window_pattern"),
        ("gemma4_small", {"attention.value_length_swa": 8}, "value_length_swa"),
        ("lfm2_moe", {"expert_gating_func": 1}, "expert_gating_func"),
        ("lfm2_moe", {"expert_weights_scale": 2.0}, "expert_weights_scale"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused(name, keys, cause, exported, tmp_path):
    with pytest.raises(lmkin.LmkinError, match=cause):
        open_weights(resolve(rewritten(exported(name)[1], tmp_path / "m.gguf", own_keys=keys)))


@pytest.mark.parametrize("family", ["granite4", "granite4_moe"])
def test_granite_is_refused_in_the_types_whose_inputs_llama_cpp_sums_in_float16(family, tmp_path):
    folder = write_current(tmp_path / "float", family)
    saved = lmkin.quantize(folder, tmp_path / "saved", low_bit="asym_int5").folder
    for model, low_bit in ((folder, "Q4_1"), (saved, None)):
        with pytest.raises(UsageError, match="would write nonsense"):
            lmkin.export_model(model, tmp_path / "a.gguf", "gguf", low_bit=low_bit)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["float", "saved"]
