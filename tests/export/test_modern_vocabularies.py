"""The kinds of vocabulary that today's families have, in the real llama.cpp."""

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import TokenizersBackend

import lmkin
from lmkin.host import dispatch
from tests.export.llama_cpp import serve
from tests.export.test_modern import field
from tests.families.current import write_current
from tests.families.modern import write_modern
from tests.packed.support import rewritten
from tests.support import ROOT, checkpoint, write_llama

TEXTS = ("Hello, WORLD's camelCase 12345!", "  two  spaces\n\n\tand/\n你好 😀", "a<|end|>b <|end|> c", "x    y")
TEXTS += ("नमस्ते e\u0301x，ΑΒγ 한국어です。 (a+b)*$c  ",)
CORPUS = [(ROOT / "LICENSE").read_text(), *TEXTS * 20]
SPLITTERS = {name: steps for known in dispatch.ask_all("gguf_splitters") for name, steps in known.items()}
SEVERAL_STEPS = ("deepseek-llm", "deepseek-coder", "deepseek-v3", "viking")


def with_tokenizer(folder, name, backend, **options):
    write_modern(folder, name, vocab_size=800, eos_token_id=None, pad_token_id=None)
    TokenizersBackend(tokenizer_object=backend, eos_token="<|end|>", **options).save_pretrained(folder)
    return folder


def export(folder, **options):
    return lmkin.export_model(folder, folder.with_suffix(".gguf"), "gguf", **options)[0]


def assert_same_ids(folder, texts=TEXTS):
    tokenizer = lmkin.get_model_tokenizer(folder, load_model=False)[1]
    reopened = lmkin.get_model_tokenizer(file := export(folder), load_model=False)[1]
    with serve(file) as llama:
        for text in texts:
            ids = tokenizer.encode(text, add_special_tokens=False)
            assert llama.encode(text) == reopened.encode(text, add_special_tokens=False) == ids, text
            assert llama.call("/detokenize", tokens=ids)["content"] == text


@pytest.mark.parametrize("splitter", ["llama-bpe", "dbrx", "qwen2", "tekken", "gpt-4o", "qwen35", *SEVERAL_STEPS])
def test_byte_level_vocabularies(splitter, tmp_path):
    steps = [step for step in SPLITTERS[splitter] if step != "ignore_merges"]
    backend = Tokenizer(models.BPE(ignore_merges="ignore_merges" in SPLITTERS[splitter]))
    split = ("removed", True) if splitter == "dbrx" else ("isolated", False)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(
                pre_tokenizers.Digits(True) if step == "Digits" else pre_tokenizers.Split(Regex(step), *split)
                for step in steps
            ),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=780, initial_alphabet=alphabet, show_progress=False)
    )
    folder = with_tokenizer(tmp_path / "model", "mistral", backend)
    # Older builds of llama.cpp take no combining mark for a letter under two rules, whatever the file says.
    assert_same_ids(folder, TEXTS[:-1] if splitter in ("tekken", "gpt-4o") else TEXTS)
    reopened = lmkin.get_model_tokenizer(folder.with_suffix(".gguf"), load_model=False)[1]
    assert reopened.encode(TEXTS[-1], add_special_tokens=False) == backend.encode(TEXTS[-1]).ids


def test_gemmas_kind_with_runs_of_spaces_and_an_image_token_that_has_no_row(tmp_path):
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁\nabcdefghijklmnopqrstuvwxyz", "▁▁", "▁▁▁▁", "\n\n", "wo"]
    pieces += [f"<unused{number}>" for number in range(799 - len(pieces))]
    merges = [("▁", "▁"), ("▁▁", "▁▁"), ("\n", "\n"), ("w", "o")]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "▁▁▁▁", "\n\n")])
    backend.add_special_tokens(["<|end|>", "<image_soft_token>"])
    assert_same_ids(with_tokenizer(tmp_path / "model", "gemma3_text", backend))


def test_gemma_4s_kind_which_goes_by_its_merges(tmp_path):
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁\nabc", "ab", "bc", "abc", "▁▁", "\n\n"]
    merges = [("b", "c"), ("a", "b"), ("ab", "c"), ("▁", "▁"), ("\n", "\n")]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.add_special_tokens(["<|end|>", "<bos>", "<|channel>"])
    folder = write_current(tmp_path / "model", "gemma4_dense")
    TokenizersBackend(tokenizer_object=backend, eos_token="<|end|>", bos_token="<bos>").save_pretrained(folder)
    ours = export(folder)
    assert field(ours, "token_type")[len(pieces) : len(pieces) + 3] == [3, 3, 4]
    own = {"model": "gemma4", "merges": [" ".join(pair) for pair in merges], "pre": None, "add_bos_token": None}
    file = rewritten(ours, tmp_path / "theirs.gguf", keys={f"tokenizer.ggml.{key}": own[key] for key in own})
    tokenizer = lmkin.get_model_tokenizer(file, load_model=False)[1]
    with serve(file) as llama:
        for text in ("abc  ab\n\nbc<|channel> c", *TEXTS):
            assert tokenizer.encode(text) == llama.encode(text, add_special=True), text
            assert tokenizer.decode(tokenizer.encode(text)[1:]) == text


def with_a_space_before_the_first_word_only(folder, template, marks):
    """As Mistral v0.3, Phi-3 and TinyLlama are with `legacy` off."""
    tokenizer = lmkin.get_model_tokenizer(write_llama(folder, vocab_size=640), load_model=False)[1]
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.normalizer, backend.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.add_tokens(marks)
    (folder / "tokenizer.model").unlink()
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    TokenizersBackend(tokenizer_object=backend, chat_template=template, **named).save_pretrained(folder)
    return lmkin.get_model_tokenizer(folder, load_model=False)[1]


def test_a_template_leaves_out_the_spaces_that_llama_cpp_adds(tmp_path):
    template = (
        "{{ bos_token }}{% for one in messages %}{% if one.role == 'user' %}[INST] {{ one.content }}[/INST]"
        "{% else %}{{ ' ' + one.content + eos_token }}{% endif %}{% endfor %}\n"
    )
    marks = [AddedToken(text, special=True, normalized=False) for text in ("[INST]", "[/INST]")]
    tokenizer = with_a_space_before_the_first_word_only(tmp_path / "model", template, marks)
    messages = [{"role": role, "content": f"the {role}"} for role in ("user", "assistant", "user")]
    reopened = lmkin.get_model_tokenizer(file := export(tmp_path / "model"), load_model=False)[1]
    wanted, found = (one.apply_chat_template(messages)["input_ids"] for one in (tokenizer, reopened))
    with serve(file) as llama:
        assert llama.chat_ids(messages) == found == wanted
        assert llama.encode("the word") == tokenizer.encode("the word", add_special_tokens=False)
    assert "[INST] " not in (tmp_path / "Modelfile").read_text()


def test_a_chat_that_no_file_spares_a_space_is_exported_as_it_is(tmp_path):
    template = "{% for one in messages %}<|{{ one.role }}|>\n{{ one.content + eos_token }}\n{% endfor %}"
    marks = [AddedToken("<|user|>", special=False, normalized=False, rstrip=True)]
    with_a_space_before_the_first_word_only(tmp_path / "model", template, marks)
    assert field(export(tmp_path / "model"), "tokenizer.chat_template") == template


@pytest.mark.parametrize("flags", [{}, {"normalized": True}, {"lstrip": True}, {"single_word": True}])
def test_an_added_word_gets_the_same_ids_or_is_refused(flags, tmp_path):
    folder = write_llama(tmp_path / "model", vocab_size=640)
    tokenizer = lmkin.get_model_tokenizer(folder, load_model=False)[1]
    tokenizer.add_tokens([AddedToken("glimmerscope", **{"normalized": False} | flags)])
    tokenizer.save_pretrained(folder)
    if flags:
        with pytest.raises(ValueError, match=r"other ids.*'glimmerscope'.*--allow-other-ids"):
            export(folder)
        assert not folder.with_suffix(".gguf").exists()
    with serve(export(folder, allow_other_ids=bool(flags))) as llama:
        texts = ("a glimmerscope b", "aglimmerscopeb")
        same = all(llama.encode(text) == tokenizer.encode(text, add_special_tokens=False) for text in texts)
    assert same == (not flags)


def test_a_vocabulary_that_normalises_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"other ids.*full-width"):
        lmkin.export_model(checkpoint("baichuan-7b"), tmp_path / "model.gguf", "gguf")


@pytest.mark.parametrize("to", ["gguf", "transformers"])
def test_a_pad_token_without_a_row(to, tmp_path):
    rows = len(lmkin.get_model_tokenizer(write_llama(tmp_path / "model"), load_model=False)[1])
    folder = write_llama(tmp_path / "model", vocab_size=rows)
    tokenizer = lmkin.get_model_tokenizer(folder, load_model=False)[1]
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(folder)
    out = lmkin.export_model(folder, tmp_path / "out", to)[0]
    if to == "transformers":
        assert TokenizersBackend.from_pretrained(out).pad_token_id < rows
    else:
        with serve(out) as llama:
            assert llama.encode("the word") == tokenizer.encode("the word", add_special_tokens=False)
