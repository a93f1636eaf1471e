"""A folder that may be a base or a chat model is tuned as either needs, and stays in doubt wherever it is saved."""

import pytest

import lmkin
from lmkin.data.chat_setup import set_up_chat
from lmkin.host.resolve import resolve
from tests.support import copy_of, edit_json, read


@pytest.fixture
def doubtful(tmp_path):
    folder = copy_of("baichuan-13b", tmp_path / "model")
    (folder / "generation_config.json").unlink()
    return folder


def test_its_control_tokens_are_trained_and_no_name_is_stored(doubtful, data, tmp_path):
    adapter = lmkin.tune(doubtful, data, tmp_path / "adapter", max_steps=1, dtype="float32").folder
    assert {195, 196} <= set(read(adapter / "adapter_config.json")["trainable_token_indices"]["lm_head"])
    assert read(adapter / "lmkin_adapter.json")["base"]["model_type"] is None
    lmkin.merge_adapter(doubtful, adapter, tmp_path / "merged")
    assert "lmkin_model_type" not in read(tmp_path / "merged" / "config.json")
    assert lmkin.get_model_tokenizer(tmp_path / "merged", load_model=False)[1].chat_template


def test_every_copy_stays_in_doubt_until_it_is_named(doubtful, tmp_path):
    lmkin.quantize(doubtful, tmp_path / "low-bit", low_bit="sym_int8")
    lmkin.get_model_tokenizer(doubtful)[0].save_pretrained(tmp_path / "saved")
    for copy in ("low-bit", "saved"):
        entry = resolve(tmp_path / copy).entry
        assert (entry.name, entry.base_twin) == ("baichuan-13b-chat", "baichuan-13b")
    lmkin.build_model("baichuan-13b", False, model_dir=tmp_path / "saved").save_pretrained(tmp_path / "named")
    entry = resolve(tmp_path / "named").entry
    assert (entry.name, entry.base_twin) == ("baichuan-13b", None)


@pytest.mark.parametrize("to", ["transformers", "gguf"])
@pytest.mark.parametrize("name", [None, "baichuan2-7b-chat"])
def test_an_export_hands_the_doubt_on(name, to, tmp_path):
    folder = copy_of("baichuan2-7b", tmp_path / "model")
    (folder / "generation_config.json").unlink()
    source = {"model_dir": folder} if name else {}
    out = lmkin.export_model(name or folder, tmp_path / f"out.{to}", to, allow_other_ids=True, **source)[0]
    tokenizer = lmkin.get_model_tokenizer(out, load_model=False)[1]
    assert set_up_chat(resolve(out), tokenizer).is_new_to_model == (name is None)


@pytest.mark.parametrize(
    ("variant", "origin", "name"),
    [
        ("baichuan-13b", "baichuan-inc/Baichuan-13B-Chat", "baichuan-13b-chat"),
        ("baichuan2-7b", "/cache/models--baichuan-inc--Baichuan2-7B-Chat/snapshots/1", "baichuan2-7b-chat"),
        ("baichuan-13b", "/chatbots/Baichuan-13B-Base", "baichuan-13b"),
        ("qwen-7b", "Qwen/Qwen-7B", "qwen-7b"),
        ("internlm-7b", "internlm/internlm-chat-7b", "internlm-7b-chat"),
    ],
)
def test_the_model_that_a_fine_tune_was_loaded_from_tells(variant, origin, name, tmp_path):
    folder = copy_of(variant, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"_from_model_config": true, "eos_token_id": 2}')
    edit_json(folder / "config.json", _name_or_path=origin)
    entry = resolve(folder).entry
    assert (entry.name, entry.base_twin) == (name, None)
