import pytest

import lmkin
from lmkin.host.resolve import resolve
from lmkin.lowbit import AutoModelForCausalLM
from lmkin.text.profile import generation_settings
from tests.support import FAMILIES, checkpoint, copy_of


@pytest.mark.parametrize("job", ["merge", "quantize"])
def test_a_written_folder_keeps_the_familys_sampling_for_chat_and_stays_greedy_in_generate(job, tmp_path):
    base = checkpoint("chatglm3-6b")
    if job == "merge":
        lmkin.merge_adapter(base, FAMILIES / "chatglm3-6b" / "lora-default", tmp_path)
    else:
        AutoModelForCausalLM.from_pretrained(base, load_in_4bit=True).save_low_bit(tmp_path)
    assert generation_settings(resolve(tmp_path)).items() >= {"do_sample": True, "top_p": 0.8}.items()
    assert not lmkin.get_model_tokenizer(tmp_path)[0].generation_config.do_sample


def test_a_folders_own_sampling_wins_whole(tmp_path):
    folder = copy_of("chatglm3-6b", tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    assert generation_settings(resolve(folder)) == {"do_sample": False}
