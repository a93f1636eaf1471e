"""A pad token that has no row in the embedding."""

import pytest
import torch

import lmkin
from lmkin.lowbit import AutoModelForCausalLM
from tests.support import edit_json, write_llama


@pytest.mark.parametrize("listed", [None, "past the end", -1])
@pytest.mark.parametrize("low_bit", [False, True])
def test_a_batch_is_padded_with_an_id_that_has_a_row(tmp_path, listed, low_bit):
    folder = write_llama(tmp_path / "model")
    rows = len(lmkin.get_model_tokenizer(folder, load_model=False)[1])
    write_llama(folder, vocab_size=rows)
    added = {str(rows): {"content": "[PAD]", "special": True}}
    edit_json(folder / "tokenizer_config.json", pad_token="[PAD]", added_tokens_decoder=added, padding_side="left")
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, pad_token_id=rows if listed == "past the end" else listed)
    if low_bit:
        AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit="sym_int8").save_low_bit(folder := tmp_path / "8")
    model, tokenizer, _ = lmkin.get_model_tokenizer(folder)
    assert tokenizer.convert_tokens_to_ids("[PAD]") == rows

    texts = ["Hi", "A rather longer text"]
    batch, alone = (tokenizer(some, padding=True, return_tensors="pt") for some in (texts, texts[:1]))
    first = model.generate(**alone, max_new_tokens=1, do_sample=False)[0, -1].item()
    # The first row ends at once, and is then fed the pad id.
    replies = model.generate(**batch, max_new_tokens=3, do_sample=False, eos_token_id=first)[:, -3:]
    assert torch.equal(replies[0], torch.tensor([first, *[tokenizer.eos_token_id] * 2]))
