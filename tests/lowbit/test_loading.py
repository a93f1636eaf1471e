"""from_pretrained, and the model that it gives."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lmkin
from lmkin.errors import CheckpointError, UsageError
from lmkin.lowbit import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, runtime_info
from lmkin.modeling.lowbit import reference
from lmkin.modeling.lowbit.formats import quantize
from lmkin.modeling.lowbit.layers import LowBitLinear
from lmkin.modeling.lowbit.reference import dequantize
from lmkin.weights.block_formats import FORMATS
from tests.lowbit.support import TYPES, assert_same_logits, random_ids
from tests.support import FAMILIES, VARIANTS, checkpoint, edit_json, expected_tensors, write_llama


def load(folder, low_bit="sym_int4", **options):
    return AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit=low_bit, **options)


def types_in(model):
    return {path: layer.matrix.form.name for path, layer in model.named_modules() if isinstance(layer, LowBitLinear)}


def imitation(folder, low_bit):
    """transformers' own float model, with the rounded weights and with each layer's input rounded."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = dequantize(quantize(layer.weight, low_bit), low_bit, layer.in_features)
            layer.register_forward_pre_hook(
                lambda _, args: (
                    args[0]
                    + (
                        reference.round_inputs(args[0].flatten(0, 1), FORMATS[low_bit]).view_as(args[0]) - args[0]
                    ).detach()
                )
            )
    return model


@pytest.mark.parametrize("low_bit", TYPES)
def test_logits_and_gradients_are_those_of_the_rounded_weights(llama, low_bit):
    model, expected, ids = load(llama, low_bit), imitation(llama, low_bit), random_ids(2, 12)
    assert list(types_in(model).values()) == [low_bit] * 15
    outputs = [one(ids, labels=ids) for one in (model, expected)]
    assert_same_logits(outputs[0].logits, outputs[1].logits)
    for output in outputs:
        output.loss.backward()
    ours, theirs = (one.model.layers[0].input_layernorm.weight.grad for one in (model, expected))
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_stays_close_to_its_vendors_logits(variant):
    model, expected = load(checkpoint(variant), "sym_int8", trust_remote_code=True), expected_tensors(variant)
    assert all(isinstance(layer, LowBitLinear) for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    assert (model(expected["input_ids"]).logits - expected["logits"]).norm() < 0.04 * expected["logits"].norm()


@pytest.mark.parametrize("low_bit", [name for name in TYPES if name != "iq4_nl"])
def test_int4_checkpoints_lose_nothing(low_bit):
    path = "transformer.encoder.layers.1.mlp.dense_4h_to_h"
    vendor = lmkin.get_model_tokenizer(checkpoint("chatglm2-6b-int4"), "float32")[0].get_submodule(path)
    ours = load(checkpoint("chatglm2-6b-int4"), low_bit).get_submodule(path)
    assert torch.equal(ours.matrix.floats(), vendor(torch.eye(vendor.in_features)).T)


@pytest.mark.parametrize("auto_class", [AutoModel, AutoModelForSeq2SeqLM])
@pytest.mark.parametrize("load_in_4bit", [True, False])
def test_chatglm_comes_with_its_head(auto_class, load_in_4bit):
    options = {"model_dir": checkpoint("chatglm2-6b"), "trust_remote_code": True, "optimize_model": True}
    model = auto_class.from_pretrained("chatglm2-6b", load_in_4bit=load_in_4bit, **options)
    assert model.generate(random_ids(1, 4), max_new_tokens=2, do_sample=False).shape == (1, 6)
    assert bool(types_in(model)) == load_in_4bit


def test_with_no_type_the_model_is_float(llama):
    ids, expected = random_ids(1, 5), transformers.AutoModelForCausalLM.from_pretrained(llama)
    model = AutoModelForCausalLM.from_pretrained(llama)
    assert runtime_info(model) is None
    assert torch.equal(model(ids).logits, expected(ids).logits)
    assert torch.equal(AutoModel.from_pretrained(llama)(ids)[0], expected.model(ids)[0])


def test_a_model_without_its_head_says_what_it_left_out(llama, caplog):
    ids = random_ids(1, 5)
    assert torch.equal(AutoModel.from_pretrained(llama, load_in_4bit=True)(ids)[0], load(llama).model(ids)[0])
    assert "not used: lm_head.weight" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_models_and_inputs(llama, dtype):
    model, ids = load(llama, "sym_int8"), random_ids(2, 8)
    expected, inputs = model(ids).logits, torch.randn(3, 64).to(dtype)
    assert torch.equal(model.lm_head(inputs), model.lm_head(inputs.float()).to(dtype))
    for narrow in (load(llama, "sym_int8", torch_dtype=dtype), model.to(dtype)):
        found = narrow(ids).logits
        assert (found.dtype, narrow.dtype, len(types_in(narrow))) == (dtype, dtype, 15)
        assert (found - expected).norm() < 0.05 * expected.norm()


def test_widths_that_do_not_fit_a_block(tmp_path):
    padded = write_llama(tmp_path / "padded", hidden_size=40, intermediate_size=100)
    assert_same_logits(load(padded)(random_ids(2, 6)).logits, imitation(padded, "sym_int4")(random_ids(2, 6)).logits)
    narrow = load(write_llama(tmp_path / "narrow", hidden_size=16))
    assert sorted(types_in(narrow)) == [f"model.layers.{index}.mlp.down_proj" for index in (0, 1)]
    assert narrow.generate(random_ids(1, 3), max_new_tokens=2).shape == (1, 5)


def test_a_tied_head_is_one_8_bit_matrix(tmp_path):
    model = load(write_llama(tmp_path, tie_word_embeddings=True))
    model.tie_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert types_in(model)["lm_head"] == "sym_int8"
    stored = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]
    torch.testing.assert_close(model.get_input_embeddings()(torch.arange(608)), stored, atol=0.005, rtol=0)


def test_the_weights_are_small_and_no_whole_float_matrix_is_read(monkeypatch):
    from lmkin.checkpoints.reader import Checkpoint

    sizes, read = {}, Checkpoint.read

    def spy(self, name, rows=None):
        tensor = read(self, name, rows)
        sizes[name] = max(sizes.get(name, 0), tensor.numel())
        return tensor

    monkeypatch.setattr(Checkpoint, "read", spy)
    monkeypatch.setattr("lmkin.engine.matrix._CHUNK_VALUES", 2048)
    model = load(checkpoint("qwen-7b"))
    assert max(size for name, size in sizes.items() if "wte" not in name) <= 32 * 96
    assert model.lm_head.weight.nbytes == 640 * 2 * 18
    assert model.get_input_embeddings().weight.nbytes == 640 * 64 * 2
    assert model.get_memory_footprint() < model.num_parameters() * 1.1


def test_modules_to_not_convert(llama, caplog):
    model = load(llama, modules_to_not_convert=["lm_head", "layers.1", "q_proj", "vision"])
    assert len(types_in(model)) == 6
    assert torch.equal(model.lm_head.weight, load_file(llama / "model.safetensors")["lm_head.weight"])
    assert "'vision', which this model does not have" in caplog.text


def test_copies_and_state_dicts(llama, tmp_path):
    model, ids = load(llama), random_ids(1, 6)
    other = load(write_llama(tmp_path / "other", initializer_range=0.3))
    save_file(model.state_dict(), tmp_path / "state")
    other.load_state_dict(load_file(tmp_path / "state"))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), other):
        assert torch.equal(twin(ids).logits, model(ids).logits)
        assert runtime_info(twin).path == "fast"
    with pytest.raises(UsageError, match="another size or type"):
        load(llama, "sym_int5").load_state_dict(model.state_dict())


def test_writing_to_a_weight_takes_effect():
    model = load(checkpoint("qwen-7b"))
    twin, before = copy.deepcopy(model), model.lm_head.matrix.floats()
    model.lm_head.weight.data += 1
    model.get_input_embeddings().weight.data[3] = 0
    torch.testing.assert_close(model.lm_head(torch.eye(64)).T, before + 1)
    assert not model.get_input_embeddings()(torch.tensor(3)).any()
    assert torch.equal(twin.lm_head.matrix.floats(), before)
    assert twin.get_input_embeddings()(torch.tensor(3)).any()


@pytest.mark.parametrize("tied", [False, True])
def test_the_vocabulary_can_grow(tmp_path, tied):
    model, ids = load(write_llama(tmp_path / "float", tie_word_embeddings=tied)), random_ids(1, 5)
    before = model(ids).logits
    model.resize_token_embeddings(640, mean_resizing=False)
    model.save_low_bit(tmp_path / "saved")
    with torch.no_grad():
        for grown in (model, AutoModelForCausalLM.load_low_bit(tmp_path / "saved")):
            assert (grown(ids).logits[..., :608] - before).norm() < 0.02 * before.norm()
            assert grown(torch.tensor([[639]])).logits.shape == (1, 1, 640)


def test_a_checkpoints_own_code_runs_only_when_asked(tmp_path):
    folder = write_llama(tmp_path / "float")
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    edit_json(
        folder / "config.json",
        model_type="own",
        auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"},
    )
    with pytest.raises(UsageError, match="trust_remote_code"):
        load(folder)
    model = load(folder, trust_remote_code=True)
    model.save_low_bit(tmp_path / "saved")
    again = AutoModelForCausalLM.load_low_bit(tmp_path / "saved", trust_remote_code=True)
    assert type(again).__name__ == "Own"
    assert torch.equal(again(random_ids(1, 4)).logits, model(random_ids(1, 4)).logits)


def test_a_pipeline_takes_it(llama):
    model, tokenizer = load(llama), lmkin.get_model_tokenizer(llama, load_model=False)[1]
    generator = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
    answer = generator("Hello", max_new_tokens=4, do_sample=False, return_tensors=True)[0]["generated_token_ids"]
    assert answer == model.generate(**tokenizer("Hello", return_tensors="pt"), max_new_tokens=4)[0].tolist()


@pytest.mark.parametrize("variant", ["baichuan2-13b", "chatglm3-6b", "qwen-7b"])
def test_a_published_adapter_loads(variant):
    model = peft.PeftModel.from_pretrained(
        load(checkpoint(variant), "sym_int8"), FAMILIES / variant / "lora-all-linear"
    )
    expected = expected_tensors(variant)
    with torch.no_grad():
        error = (model(input_ids=expected["input_ids"]).logits - expected["lora_all_linear_logits"]).norm()
    assert error < 0.15 * (expected["logits"] - expected["lora_all_linear_logits"]).norm()


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head", "embed_tokens"]}])
def test_an_adapter_trains_saves_and_merges(llama, tmp_path, options):
    ids, base = random_ids(2, 10), load(llama)
    base.gradient_checkpointing_enable()
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **options))
    optimizer = torch.optim.AdamW([one for one in model.train().parameters() if one.requires_grad], 0.01)
    losses = []
    for _ in range(8):
        losses.append(model(input_ids=ids, labels=ids, use_cache=False).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.6 * losses[0]
    expected = model.eval()(input_ids=ids).logits
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(
        peft.PeftModel.from_pretrained(load(llama), tmp_path / "adapter")(input_ids=ids).logits, expected
    )
    with pytest.raises(UsageError, match="carries an adapter"):
        model.save_low_bit(tmp_path / "both")
    assert (model.merge_and_unload()(ids).logits - expected).norm() < 0.04 * expected.norm()


def test_training_keeps_no_float_weight_for_the_backward_pass(llama):
    layer, kept = load(llama).lm_head, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        out = layer(torch.randn(2, 64, requires_grad=True))
    assert out.requires_grad
    assert not kept


def test_a_plugins_own_loader_is_followed(llama, register):
    class Doubling:
        @lmkin.hookimpl
        def model_specs(self):
            return [lmkin.ModelSpec(name="doubled")]

        @lmkin.hookimpl
        def load_weights(self, default):
            model = default()
            model.lm_head.weight.data *= 2
            return model

    register(Doubling)
    ids = random_ids(1, 4)
    torch.testing.assert_close(load("doubled", model_dir=llama)(ids).logits, 2 * load(llama)(ids).logits)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"low_bit": "nf4"}, "sym_int4, asym_int4, sym_int5, asym_int5, sym_int8"),
        ({"device_map": "cuda"}, "CPU only"),
        ({"torch_dtype": "float64"}, "not in float64"),
        ({"quantization_config": {"load_in_8bit": True}}, "drop quantization_config"),
        ({"mixed_precision": True}, "mixed_precision"),
        ({"low_bit": None, "load_in_8bit": True}, 'load_in_low_bit="sym_int8"'),
        ({"low_bit": None, "load_in_4bits": True}, "load_in_4bits"),
        ({"use_cash": True}, "use_cash is not an option"),
    ],
)
def test_wrong_options(llama, options, message):
    with pytest.raises(UsageError, match=message):
        load(llama, **options)


def test_wrong_uses(llama, tmp_path):
    with pytest.raises(UsageError, match="AutoModelForSeq2SeqLM cannot load"):
        AutoModelForSeq2SeqLM.from_pretrained(llama, load_in_4bit=True)
    with pytest.raises(UsageError, match="CPU only"):
        load(llama).to("meta")
    with pytest.raises(UsageError, match="save_low_bit"):
        load(llama).save_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, r"Missing: (model\.)?layers\.2"),
        ({"num_hidden_layers": 1}, r"Extra: model\.layers\.1"),
        ({"intermediate_size": 128}, r"down_proj.weight is \[64, 96\], not \[64, 128\]"),
    ],
)
@pytest.mark.parametrize("auto_class", [AutoModel, AutoModelForCausalLM])
def test_a_checkpoint_that_does_not_fit_its_config(tmp_path, auto_class, change, message):
    edit_json(write_llama(tmp_path) / "config.json", **change)
    with pytest.raises(CheckpointError, match=message):
        auto_class.from_pretrained(tmp_path, load_in_4bit=True)
