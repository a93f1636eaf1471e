"""The families whose blocks have more parts than a Llama's, through every job, against transformers' classes."""

import functools
import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

import lmkin
from lmkin import lowbit
from lmkin.chat import Conversation
from lmkin.host.resolve import resolve
from lmkin.modeling.description_check import why_untrusted
from lmkin.testing import write_tiny_checkpoint
from lmkin.weights.folder import open_weights
from lmkin.weights.roles import DecoderWeights
from tests.families.current import CONFIGS, UNDESCRIBED, VARIANTS, stock_model, write_current, write_mxfp4
from tests.generation.support import TEMPLATE
from tests.support import edit_json

IDS = torch.randint(256, (1, 48), generator=torch.Generator().manual_seed(0))
# One for each way of storing a model.
LAYOUTS = (
    "qwen3_5_moe",
    "qwen3_next",
    "gemma4_small",
    "gemma4_moe",
    "gpt_oss",
    "granite4_moe",
    "lfm2_moe",
    "ministral3",
)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    @functools.cache
    def folder(name):
        written = write_current(tmp_path_factory.mktemp(name), name, decisive=True)
        (written / "chat_template.jinja").write_text(TEMPLATE)
        return written

    return folder


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS, use_cache=False).logits


def worst_error(found, wanted):
    return float(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max())


def tensors_in(folder):
    return {name: one for file in folder.glob("*.safetensors") for name, one in load_file(file).items()}


def write_data(folder):
    (data := folder / "data.jsonl").write_text(json.dumps({"prompt": "Hi there", "completion": "Hello to you, too."}))
    return data


@pytest.mark.parametrize("name", CONFIGS)
def test_the_description_has_a_place_for_every_tensor_in_both_spellings(name, published, tmp_path):
    resolved = resolve(published(name))
    assert resolved.entry.spec.generic and why_untrusted(resolved) is None
    DecoderWeights(open_weights(resolved), resolved.architecture)
    AutoConfig.from_pretrained(resolved.folder).save_pretrained(tmp_path)
    assert resolve(tmp_path).description == resolved.architecture


@pytest.mark.parametrize(("name", "changes"), VARIANTS)
def test_the_description_follows_other_settings(name, changes, tmp_path):
    resolved = resolve(write_current(tmp_path, name, **changes))
    DecoderWeights(open_weights(resolved), resolved.architecture)


@pytest.mark.parametrize("name", LAYOUTS)
def test_it_loads_chats_and_is_measured_as_its_class(name, published, tmp_path):
    stock, (model, tokenizer, _) = stock_model(published(name)), lmkin.get_model_tokenizer(published(name))
    assert_close(logits(model), logits(stock), atol=1e-4, rtol=0)
    chat = Conversation.open(published(name), dtype="float32")
    for text in ("Tell me of something that is past the window.", "And then?"):
        prompt = tokenizer.apply_chat_template(
            [*chat.messages, {"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
        wanted = stock.generate(prompt, do_sample=False, max_new_tokens=4, eos_token_id=256)[0, prompt.shape[1] :]
        assert (
            chat.reply(text, max_new_tokens=4, do_sample=False).text.strip()
            == tokenizer.decode(wanted, skip_special_tokens=True).strip()
        )
    (data := tmp_path / "text.jsonl").write_text(json.dumps({"text": "Some words, and then some more words."}))
    ids = torch.tensor([[*tokenizer("Some words, and then some more words.")["input_ids"], 256]])
    loss = torch.nn.functional.cross_entropy(stock(input_ids=ids).logits[0, :-1], ids[0, 1:])
    assert lmkin.evaluate(published(name), data, dtype="float32")["loss"] == pytest.approx(float(loss), abs=1e-3)


@pytest.mark.parametrize("kind", ["image", "input_audio"])
def test_a_wrapper_refuses_what_only_its_towers_could_read(kind, published):
    chat = Conversation.open(published("gemma4_small"))
    with pytest.raises(lmkin.LmkinError, match=kind):
        chat.reply({"role": "user", "content": [{"type": kind, "url": "a"}, {"type": "text", "text": "What is it?"}]})
    assert not chat.messages


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_low_bit_folder_holds_the_experts_in_blocks_and_opens_in_both_libraries(name, published, tmp_path):
    saved = lmkin.quantize(published(name), tmp_path / "low", low_bit="sym_int8").folder
    network, weights = resolve(saved).architecture, open_weights(resolve(saved))
    for block in DecoderWeights(weights, network).blocks:
        floats = {role for role, tensor in block.items() if len(tensor.shape) == 2 and not tensor.form}
        assert floats == block.keys() & {"router.weight", "shared_router.weight", "a.weight", "b.weight"}
    found = logits(lowbit.AutoModelForCausalLM.load_low_bit(saved))
    assert worst_error(found, logits(stock_model(published(name)))) < 0.08
    (exported,) = lmkin.export_model(saved, tmp_path / "stock", "transformers")
    assert worst_error(found, logits(stock_model(exported))) < 0.08


@pytest.mark.parametrize("name", ["gemma4_small", "gpt_oss"])
def test_calibration_comes_closer_than_plain_rounding(name, published, tmp_path):
    (text := tmp_path / "text.txt").write_text("".join(map(chr, (IDS[0] % 90 + 33).tolist())) * 8)
    ids = lmkin.get_model_tokenizer(published(name), load_model=False)[1](text.read_text()[:48], return_tensors="pt")
    errors = []
    for options in ({"calibration_data": text}, {}):
        saved = lmkin.quantize(published(name), tmp_path / "low", low_bit="sym_int4", overwrite=True, **options).folder
        with torch.no_grad():
            found, wanted = (
                one(ids["input_ids"]).logits
                for one in (lowbit.AutoModelForCausalLM.load_low_bit(saved), stock_model(published(name)))
            )
        errors.append(float((found - wanted).norm()))
    assert errors[0] < errors[1]


@pytest.mark.parametrize("name", LAYOUTS)
def test_tuning_reaches_every_expert_and_a_merge_keeps_what_text_does_not_use(name, published, tmp_path):
    folder, network = published(name), resolve(published(name)).architecture
    lmkin.tune(folder, write_data(tmp_path), tmp_path / "tuned", max_steps=2, learning_rate=3e-3, dtype="float32")
    lmkin.merge_adapter(folder, tmp_path / "tuned", tmp_path / "merged")
    live = logits(peft.PeftModel.from_pretrained(stock_model(folder), tmp_path / "tuned"))
    assert worst_error(live, logits(stock_model(folder))) > 0.01
    assert worst_error(logits(stock_model(tmp_path / "merged")), live) < 1e-3
    before, after = tensors_in(folder), tensors_in(tmp_path / "merged")
    assert before.keys() == after.keys()
    assert not [key for key in before if network.names.is_unused(key) and not torch.equal(before[key], after[key])]
    old, new = (DecoderWeights(open_weights(resolve(one)), network).blocks[-1] for one in (folder, tmp_path / "merged"))
    changed = {role.partition(".")[0] for role in old if not torch.equal(old[role].load(), new[role].load())}
    assert {"gate", "up", "down", "out"} <= changed
    if network.mixtures:
        assert any(not torch.equal(old[f"down.{n}.weight"].load(), new[f"down.{n}.weight"].load()) for n in range(6))


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_an_adapter_of_the_class_that_transformers_chooses_runs_and_merges(name, published, tmp_path):
    """For the first, that is the text model alone. For the second, LoRA also goes on the vision tower."""
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    live = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(published(name)), config)
    live.save_pretrained(tmp_path / "adapter")
    lmkin.merge_adapter(published(name), tmp_path / "adapter", tmp_path / "merged")
    assert worst_error(logits(stock_model(tmp_path / "merged")), logits(live)) < 1e-3
    data = write_data(tmp_path)
    losses = [
        lmkin.evaluate(model, data, adapter=adapter, dtype="float32")["loss"]
        for model, adapter in ((published(name), tmp_path / "adapter"), (tmp_path / "merged", None))
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)


@pytest.mark.parametrize("kind", ["wrapper", "unknown key"])
def test_a_mixture_without_a_description_is_tuned_and_merged_also_in_blocks(kind, tmp_path):
    if kind == "wrapper":
        folder = write_tiny_checkpoint(tmp_path / "model", UNDESCRIBED)
        tensors = tensors_in(folder)
        for key in filter(lambda key: key.endswith("experts.down_proj"), tensors):
            if tensors[key].shape[1] == 64:  # As it is published.
                tensors |= {one: tensors[one].mT.contiguous() for one in (key, key.replace("down", "gate_up"))}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    else:
        folder = write_current(tmp_path / "model", "gpt_oss", decisive=True)
        edit_json(folder / "config.json", qk_clip=2)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    assert resolve(folder).architecture is None
    lmkin.tune(folder, write_data(tmp_path), tmp_path / "tuned", max_steps=2, learning_rate=3e-3, dtype="float32")
    live = logits(peft.PeftModel.from_pretrained(stock_model(folder), tmp_path / "tuned"))
    (tmp_path / "tuned" / "lmkin_adapter.json").unlink()
    for base, bound in ((folder, 1e-3), (lmkin.quantize(folder, tmp_path / "low", low_bit="sym_int8").folder, 0.08)):
        lmkin.merge_adapter(base, tmp_path / "tuned", tmp_path / "merged", overwrite=True)
        assert worst_error(logits(stock_model(tmp_path / "merged")), live) < bound
    assert worst_error(logits(stock_model(folder)), live) > 0.1


@pytest.mark.parametrize("name", ["gemma4_dense", "olmo3", "gpt_oss"])
def test_a_model_that_transformers_saved_is_exported_as_the_same_network(name, tmp_path):
    plain = {"rope_scaling": {"rope_type": "default"}} if name == "gpt_oss" else {}
    folder = write_current(tmp_path / "model", name, **plain)
    config = AutoConfig.from_pretrained(folder).get_text_config()
    write_tiny_checkpoint(folder, json.loads(config.to_json_string()))
    (exported,) = lmkin.export_model(folder, tmp_path / "stock", "transformers")
    assert resolve(exported).architecture == resolve(folder).architecture is not None
    assert torch.equal(logits(stock_model(exported)), logits(stock_model(folder)))


def test_a_wrapper_is_exported_whole_and_stops_where_its_text_model_does(tmp_path):
    clipped = CONFIGS["gemma4_dense"]["vision_config"] | {"use_clipped_linears": True}
    text = CONFIGS["gemma4_dense"]["text_config"] | {"eos_token_id": 7}
    folder = write_tiny_checkpoint(
        tmp_path / "model", CONFIGS["gemma4_dense"] | {"vision_config": clipped, "text_config": text}
    )
    (folder / "generation_config.json").unlink()
    (folder / "processor_config.json").write_text("{}")
    (exported,) = lmkin.export_model(folder, tmp_path / "stock", "transformers")
    assert_close(tensors_in(exported), tensors_in(folder), atol=0, rtol=0)
    assert (exported / "processor_config.json").is_file() and resolve(exported).config["eos_token_id"] == 7


@pytest.fixture
def mxfp4(tmp_path):
    """A published gpt-oss, and the same values as floats."""
    floats = write_current(tmp_path / "floats", "gpt_oss")
    (floats / "chat_template.jinja").write_text(TEMPLATE)
    return write_mxfp4(floats, tmp_path / "mxfp4"), floats


def test_mxfp4_is_read_exactly_tuned_and_merged(mxfp4, tmp_path):
    packed, floats = mxfp4
    model = lmkin.get_model_tokenizer(packed, "float32")[0]
    assert_close(logits(model), logits(stock_model(floats)), atol=1e-4, rtol=0)
    assert model.model.layers[0].mlp.experts.down_proj.nbytes == 6 * 64 * 96 * 17 // 32
    (exported,) = lmkin.export_model(packed, tmp_path / "stock", "transformers")
    assert_close(logits(stock_model(exported)), logits(model), atol=1e-4, rtol=0)
    lmkin.tune(packed, write_data(tmp_path), tmp_path / "tuned", max_steps=2, learning_rate=3e-3, dtype="float32")
    lmkin.merge_adapter(packed, tmp_path / "tuned", tmp_path / "merged", dtype="float32")
    live = logits(peft.PeftModel.from_pretrained(stock_model(floats), tmp_path / "tuned"))
    assert worst_error(logits(stock_model(tmp_path / "merged")), live) < 1e-3 < worst_error(logits(model), live)


@pytest.mark.parametrize(
    ("low_bit", "attention"),
    [(None, "Q8_0"), ("sym_int4", "Q4_0"), ("Q2_K", "IQ4_NL")],  # Too narrow for K types.
)
def test_quantising_keeps_mxfp4_as_it_is(low_bit, attention, mxfp4, tmp_path):
    packed, floats = mxfp4
    saved = resolve(lmkin.quantize(packed, tmp_path / "low", low_bit=low_bit).folder)
    found, wanted = (
        DecoderWeights(open_weights(one), saved.architecture).blocks[1] for one in (saved, resolve(floats))
    )
    for role in ("gate.2.weight", "up.5.weight", "down.0.weight"):
        assert found[role].form.ggml_name == "MXFP4" and torch.equal(found[role].floats(), wanted[role].floats())
    assert found["q.weight"].form.ggml_name == attention


@pytest.mark.parametrize(
    ("ending", "change", "said"),
    [
        ("scales", lambda scales: None, "must have .*down_proj_scales"),
        ("scales", lambda scales: scales[:, 1:], "no MXFP4 blocks for its scales"),
        ("scales", lambda scales: torch.full_like(scales, 255), "scale is NaN"),
        ("blocks", lambda blocks: blocks.float(), "no MXFP4 blocks"),
    ],
)
def test_damaged_mxfp4_is_named(ending, change, said, mxfp4, tmp_path):
    tensors, key = tensors_in(mxfp4[0]), f"model.layers.1.mlp.experts.down_proj_{ending}"
    tensors[key] = change(tensors[key])
    save_file(
        {name: one.contiguous() for name, one in tensors.items() if one is not None}, mxfp4[0] / "model.safetensors"
    )
    with pytest.raises(lmkin.LmkinError, match=said):
        lmkin.export_model(mxfp4[0], tmp_path / "stock", "transformers")
