"""Every family that can be exported comes back from its file as the same model."""

import re

import gguf
import pytest
import torch
from peft import LoraConfig, get_peft_model

import lmkin
from lmkin.architecture import Rotary, llama_style
from lmkin.engine.step import Feed
from lmkin.generation.opening import open_models
from lmkin.generation.plan import make_plan
from lmkin.hookspecs import ExportTarget
from lmkin.host.resolve import resolve
from lmkin.modeling import DecoderConfig, DecoderForCausalLM
from lmkin.testing import write_tiny_checkpoint
from lmkin.weights.folder import open_weights
from lmkin.weights.gguf_layout import for_model
from lmkin.weights.roles import DecoderWeights
from tests.export.llama_cpp import serve
from tests.export.test_gguf import with_random_weights
from tests.families.current import write_current
from tests.families.modern import CONFIGS, SIZES, write_modern
from tests.packed.support import TEXTS, load, logits_of, rewritten
from tests.support import ALL_VARIANTS, accepting, checkpoint, copy_of, write_llama

# llama.cpp has no such network, or has it only at its real depth.
NOT_EXPORTED = ("13b", "chatglm-6b")
MESSAGES = [{"role": role, "content": f"the {role}"} for role in ("user", "assistant", "user")]


def export(folder, tmp_path, **options):
    return lmkin.export_model(folder, tmp_path / "model.gguf", "gguf", **accepting(folder) | options)[0]


def assert_same_model(file, folder, length=48):
    """The file holds float16, which moves a logit by up to a few thousandths of their spread."""
    ours, original = logits_of(file, length), logits_of(folder, length)
    assert (ours - original).std() < 0.003 * original.std()


@pytest.mark.parametrize("name", CONFIGS)
def test_todays_families(name, tmp_path, caplog):
    folder = write_modern(tmp_path / name, name)
    file = export(folder, tmp_path)
    caplog.clear()
    assert_same_model(file, folder, length=16 if name == "mistral" else 48)
    assert not caplog.text
    assert resolve(file).config["model_type"] == ("llama" if name == "mistral" else CONFIGS[name]["model_type"])


@pytest.mark.parametrize("variant", [one for one in ALL_VARIANTS if not any(word in one for word in NOT_EXPORTED)])
def test_the_older_families_with_their_chats(variant, tmp_path):
    file = export(checkpoint(variant), tmp_path)
    assert_same_model(file, checkpoint(variant), length=16)
    ours, original = (lmkin.get_model_tokenizer(source, load_model=False)[1] for source in (file, checkpoint(variant)))
    assert bool(ours.chat_template) == bool(original.chat_template)
    if original.chat_template:
        ids = [one.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"] for one in (ours, original)]
        assert ids[0] == ids[1]


@pytest.mark.parametrize("low_bit", [None, "sym_int8"])
def test_alibi_and_a_normalised_head(tmp_path, low_bit):
    folder = with_random_weights(copy_of("baichuan2-13b", tmp_path / "model"), num_hidden_layers=40)
    ours, original = logits_of(export(folder, tmp_path, low_bit=low_bit)), logits_of(folder)
    assert (ours - original).std() < (0.02 if low_bit else 0.003) * original.std()


@pytest.mark.parametrize("name", ["baichuan2-13b", "qwen3_next"])
def test_the_parts_of_a_fused_layer_keep_their_own_types_on_the_engine(name, tmp_path, caplog):
    def in_two_types(tensors):
        for key in [key for key in tensors if re.search(r"\.attn_(q|k|v|qkv|gate)\.weight", key)]:
            kind = gguf.GGMLQuantizationType["Q5_1" if re.search("attn_(v|gate)", key) else "Q4_0"]
            tensors[key] = gguf.quantize(tensors[key].astype("float32"), kind), kind

    if name == "qwen3_next":
        folder, target = write_current(tmp_path / "model", name, decisive=True), "in_proj_qkvz"
    else:
        sizes = {"num_hidden_layers": 40, "hidden_size": 64, "num_attention_heads": 4}
        folder, target = with_random_weights(copy_of(name, tmp_path / "model"), **sizes), "W_pack"
    file, ids = rewritten(export(folder, tmp_path), tmp_path / "mixed.gguf", edit=in_two_types), list(range(10, 26))
    plain = logits_of(file, ids=ids)
    live = get_peft_model(load(file), LoraConfig(r=4, lora_alpha=1, init_lora_weights=False, target_modules=[target]))
    live.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    adapted = live(torch.tensor([ids])).logits[0].detach()
    assert {form.ggml_name for form in make_plan(file).types.by_name().values() if form} == {"Q4_0", "Q5_1"}
    caplog.clear()
    for model, wanted in zip(open_models(file, [None, tmp_path / "adapter"]), (plain, adapted), strict=True):
        feed = Feed(model.backend.new_cache(), ids, len(ids), adapter=model.adapter)
        error = (torch.from_numpy(model.backend.step([feed])[0]) - wanted).std()
        assert error < 0.03 * wanted.std() and error < 0.1 * (adapted - plain).std()
    assert not caplog.text


def test_grouped_rows_come_back_grouped():
    """As for a plugin whose own target opens as its own family."""
    weights = open_weights(resolve(checkpoint("internlm2-7b")))
    network, target = weights.architecture, ExportTarget(to="gguf", name="own")
    back = for_model(DecoderWeights(weights, network), target, network)
    assert network.grouped_qkv and all((one.array() == weights.tensors[key].array()).all() for key, one in back.items())


@pytest.mark.parametrize("variant", ["baichuan2-7b", "chatglm3-6b", "qwen-7b", "llama"])
def test_ids_are_llama_cpps(variant, tmp_path):
    file = export(write_llama(tmp_path / "llama") if variant == "llama" else checkpoint(variant), tmp_path)
    tokenizer = lmkin.get_model_tokenizer(file, load_model=False)[1]
    with serve(file) as llama:
        for text in TEXTS:
            assert tokenizer.encode(text) == llama.encode(text, add_special=True), text


def test_the_first_qwen_as_llama_cpps_converter_writes_it(tmp_path):
    """Its architecture is `qwen`, with one tensor for q, k and v, and twice the MLP's width in its keys."""
    ours = export(checkpoint("qwen-7b"), tmp_path)

    def fuse(tensors):
        for name in [name for name in tensors if ".attn_q." in name]:
            parts = [torch.tensor(tensors.pop(name.replace("_q.", f"_{role}."))) for role in "qkv"]
            tensors[name.replace("_q.", "_qkv.")] = torch.cat(parts).numpy()

    absent = dict.fromkeys(("attention.key_length", "attention.value_length", "attention.head_count_kv", "vocab_size"))
    width = 2 * gguf.GGUFReader(ours).fields["qwen2.feed_forward_length"].contents()
    theirs = rewritten(ours, tmp_path / "theirs.gguf", "qwen", absent | {"feed_forward_length": width}, edit=fuse)
    with serve(theirs) as llama:
        expected = llama.log_probabilities(list(range(10, 26)), logits_of(ours).shape[-1], 64)
    found = logits_of(theirs, ids=range(10, 26))[-1]
    assert (found - expected).std() < 0.005 * found.std()


@pytest.mark.parametrize(
    "differences",
    [
        {"attention_scale": 0.2, "embedding_scale": 3.0, "residual_scale": 0.4, "logit_scale": 0.5},
        {"qkv_bias": True},
        {"out_bias": True},
        {"mlp_bias": True},
        {"qkv_bias": True, "mlp_bias": True},
        {"qkv_bias": True, "head_dim": 32, "positions": Rotary(dims=32)},
        {"qk_norms": True},
        {"qkv_bias": True, "attention_scale": 0.2},
    ],
    ids=" ".join,
)
def test_a_plugins_model_in_a_foreign_architecture_opens_without_the_plugin(differences, tmp_path):
    class Config(DecoderConfig):
        model_type = "foreign"
        describe = staticmethod(lambda name, config: llama_style(config, interleaved=True, **differences))

    class Model(DecoderForCausalLM):
        config_class = Config

    class Plugin:
        model_specs = lmkin.hookimpl(lambda self: [lmkin.ModelSpec(name="foreign")])
        identify_model = lmkin.hookimpl(lambda self, config: "foreign" if config["model_type"] == "foreign" else None)
        describe_decoder = lmkin.hookimpl(lambda self, config: Config.describe("", config))
        model_class = lmkin.hookimpl(lambda self: Model)

    name = lmkin.register_plugin(Plugin(), "foreign")
    try:
        folder = write_tiny_checkpoint(tmp_path / "model", SIZES | {"model_type": "foreign"})
        file, original = export(folder, tmp_path), logits_of(folder)
    finally:
        lmkin.unregister_plugin(name)
    for source in (file, lmkin.export_model(file, tmp_path / "again.gguf", "gguf")[0]):
        assert (logits_of(source) - original).std() < 0.003 * original.std()
    assert make_plan(resolve(file), low_bit="sym_int8").on_engine
