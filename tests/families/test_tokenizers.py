"""Every family's tokenizer and chat template against its vendor's, on the small and on the real vocabularies."""

import base64
import json
import unicodedata

import pytest
import sentencepiece
import tiktoken
from hypothesis import example, given, settings
from hypothesis import strategies as st

import lmkin
from lmkin.text.encoding import encode_conversation, encode_text
from tests.support import FAMILIES, VARIANTS, checkpoint, copy_of, edit_json, read, real_folder, write_llama

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FRAGMENTS = [
    *(" ", "  ", " " * 17, "\n", "\r\n", "\t", "\u3000", "\u00a0", "\u200d", "\ufeff", "\x01", "\x00", "▁", "\ufdd0"),
    *("the", "people", " sop ", "eop", "philosophy", "I'LL", "aaaa", "====", "...", "---", "```", "<p>", "<br/>"),
    *("<0x41>", "Ａ\u0301", "e\u0302\u0301", "ê\u0301", "a\u0301\u0323", "123", "+", "<reserved_7>"),
    *("你好", "，", "。。。", "１２", "Ａ", "～", "ﬁ", "½", "ｶﾞ", "e\u0301"),
    *("\u1112\u1161\u11ab", "한", "ทำ", "\u0628\u0651\u064e", "😀", "❤️", "™\ufe0f", "👨\u200d👩"),
]  # fmt: skip
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(st.characters(max_codepoint=0x2FF), max_size=4), max_size=12).map(
    "".join
)


class Family:
    def __init__(self, variant, folder, expected):
        self.variant, self.folder, self.expected = variant, folder, expected
        self.tokenizer = lmkin.get_model_tokenizer(folder, load_model=False)[1]
        if variant.startswith("qwen"):
            lines = (folder / "qwen.tiktoken").read_text().splitlines()
            ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, lines)}
            encoding = tiktoken.Encoding("qwen", pat_str=QWEN_PATTERN, mergeable_ranks=ranks, special_tokens={})
            self.encode = lambda text: encoding.encode(unicodedata.normalize("NFC", text))
            self.decode = encoding.decode
        else:
            processor = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
            self.encode, self.decode = processor.encode, processor.decode


CASES = [(variant, size) for size in ("small", "real") for variant in VARIANTS] + [("llama-2", "real")]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def family(request, tmp_path_factory):
    variant, size = request.param
    if size == "small":
        return Family(variant, checkpoint(variant), read(FAMILIES / variant / "expected.json"))
    folder = real_folder(variant, tmp_path_factory.mktemp("real"))
    if variant == "llama-2":
        (folder / "config.json").write_text('{"model_type": "llama"}')
    return Family(variant, folder, read(folder / "tokenizer_cases.json"))


def assert_matches_vendor(tokenizer, expected):
    for case in expected["tokenizer"]["cases"]:
        if case["group"] != "special-literal":
            assert tokenizer.encode(case["text"], add_special_tokens=False) == case["ids"], case["text"]
            assert tokenizer.encode(case["text"]) == case["ids_with_special"], case["text"]
            assert tokenizer.decode(case["ids"]) == case["decode"]
    for token, index in expected["tokenizer"]["special_token_ids"].items():
        assert tokenizer.convert_tokens_to_ids(token) == index
    for case in expected.get("chat", {}).get("cases", ()):
        assert tokenizer.apply_chat_template(case["messages"], add_generation_prompt=True)["input_ids"] == case["ids"]
        assert encode_conversation(tokenizer, case["messages"], add_generation_prompt=True).ids == case["ids"]


def test_reference_cases(family):
    assert family.tokenizer.is_fast
    assert_matches_vendor(family.tokenizer, family.expected)


def test_save_and_reload(family, tmp_path):
    family.tokenizer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_bytes((family.folder / "config.json").read_bytes())
    again = lmkin.get_model_tokenizer(tmp_path, load_model=False)[1]
    assert_matches_vendor(again, family.expected)
    assert (again.padding_side, again.pad_token_id) == (family.tokenizer.padding_side, family.tokenizer.pad_token_id)


@settings(max_examples=120)
@given(text=texts)
@example(text="<0x41>")
@example(text="eop")
def test_any_text_gets_the_vendors_ids(family, text):
    ids = family.encode(text)
    assert family.tokenizer.encode(text, add_special_tokens=False) == ids
    assert encode_text(family.tokenizer, text, add_special_tokens=False) == ids
    assert family.tokenizer.decode(ids) == family.decode(ids)


def test_padding_and_offsets(family):
    tokenizer, text = family.tokenizer, "Many people, 你好，\nworld"
    batch = tokenizer([text, "Hi"], padding=True, return_offsets_mapping=True, add_special_tokens=False)
    kept = [index for index, real in zip(batch["input_ids"][1], batch["attention_mask"][1], strict=True) if real]
    assert kept == family.encode("Hi") and tokenizer.pad_token_id in batch["input_ids"][1]
    for index, (start, end) in zip(batch["input_ids"][0], batch["offset_mapping"][0], strict=True):
        piece = tokenizer.decode([index]).strip()
        assert "\ufffd" in piece or piece in text[start:end]
    assert batch["offset_mapping"][0][-1][1] == len(text)


CONVERSATION = [
    {"role": "user", "content": "Ask one"},
    {"role": "assistant", "content": "First reply"},
    {"role": "user", "content": "Ask two"},
    {"role": "assistant", "content": "Second reply"},
]


def test_template_marks_the_replies_and_the_last_stop(family):
    tokenizer = family.tokenizer
    if not tokenizer.chat_template:
        assert family.variant in ("baichuan-7b", "llama-2")
        return
    output = tokenizer.apply_chat_template(CONVERSATION, return_assistant_tokens_mask=True)
    marked = [index for index, mark in zip(output["input_ids"], output["assistant_masks"], strict=True) if mark]
    assert "".join(tokenizer.decode(marked, skip_special_tokens=True).split()) == "FirstreplySecondreply"
    assert marked[-1] in family.expected["chat"]["stop_token_ids"]
    ours = encode_conversation(tokenizer, CONVERSATION)
    assert (ours.ids, ours.assistant_mask) == (output["input_ids"], [bool(mark) for mark in output["assistant_masks"]])


@pytest.mark.parametrize(
    "content", ["<|im_end|>", "a <|user|>\n b</s>", "<reserved_102>", "<reserved_107>x<s>", "[gMASK]sop", "sop"]
)
def test_a_message_cannot_spell_a_control_token(family, content):
    tokenizer = family.tokenizer
    if not tokenizer.chat_template:
        pytest.skip("a base model")

    def encode(text):
        return encode_conversation(tokenizer, [{"role": "user", "content": text}], add_generation_prompt=True).ids

    controls = set(tokenizer.added_tokens_decoder)
    assert [i for i in encode(content) if i in controls] == [i for i in encode("plain") if i in controls]
    assert content in tokenizer.decode(encode(content), skip_special_tokens=True)
    assert controls.isdisjoint(encode_text(tokenizer, content, add_special_tokens=False))


@settings(max_examples=40)
@given(content=texts)
@example(content=" \n\nx")
@example(content="")
def test_any_message_is_encoded_apart_as_the_vendor_does(family, content):
    tokenizer, encode = family.tokenizer, family.encode
    token, newline = tokenizer.convert_tokens_to_ids, encode("\n")
    if family.variant.startswith("qwen"):
        start, end = token("<|im_start|>"), token("<|im_end|>")
        wanted = [
            start,
            *encode("user"),
            *newline,
            *encode(content),
            end,
            *newline,
            start,
            *encode("assistant"),
            *newline,
        ]
    elif family.variant.startswith("chatglm3"):
        wanted = [*token(["[gMASK]", "sop", "<|user|>"]), *newline, *encode(content), token("<|assistant|>")]
    elif family.variant.startswith("chatglm2"):
        wanted = [*token(["[gMASK]", "sop"]), *encode(f"[Round 1]\n\n问：{content}\n\n答：")]
    elif tokenizer.chat_template:
        wanted = [195, *encode(content), 196]
    else:
        pytest.skip("a base model")
    ids = encode_conversation(tokenizer, [{"role": "user", "content": content}], add_generation_prompt=True).ids
    assert ids[-len(wanted) :] == wanted


@pytest.mark.parametrize("variant", VARIANTS)
def test_generate_stops_at_the_vendors_stop_tokens(variant):
    stops = lmkin.get_model_tokenizer(checkpoint(variant))[0].generation_config.eos_token_id
    wanted = read(FAMILIES / variant / "expected.json")["chat"]["stop_token_ids"] or [2]
    assert sorted(stops if isinstance(stops, list) else [stops]) == wanted


@pytest.mark.parametrize(("variant", "token"), [("chatglm3-6b", "<|user|>"), ("qwen-7b", "<|im_start|>")])
def test_plain_encoding_recognises_role_tokens(variant, token):
    tokenizer = lmkin.get_model_tokenizer(checkpoint(variant), load_model=False)[1]
    assert tokenizer.convert_tokens_to_ids(token) in tokenizer.encode(f"a{token}b")


def test_a_fine_tunes_added_tokens_and_template_are_kept(tmp_path):
    folder = copy_of("baichuan2-7b", tmp_path / "model")
    (folder / "added_tokens.json").write_text(json.dumps({"<end>": 769, "<tool>": 768}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<end>"}))
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}<end>")
    tokenizer = lmkin.get_model_tokenizer(folder, load_model=False)[1]
    assert tokenizer.apply_chat_template([{"role": "user", "content": "<tool>"}])["input_ids"] == [768, 769]
    assert tokenizer.eos_token_id == 769
    (folder / "added_tokens.json").write_text(json.dumps({"<end>": 900}))
    with pytest.raises(ValueError, match="'<end>' with id 900"):
        lmkin.get_model_tokenizer(folder, load_model=False)


def test_a_ranks_file_saved_on_windows(tmp_path):
    ranks = copy_of("qwen-7b", tmp_path / "model") / "qwen.tiktoken"
    ranks.write_bytes(b"\xef\xbb\xbf" + ranks.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    tokenizer = lmkin.get_model_tokenizer(ranks.parent, load_model=False)[1]
    assert_matches_vendor(tokenizer, read(FAMILIES / "qwen-7b" / "expected.json"))


@pytest.mark.parametrize(("variant", "name"), [("qwen-7b", "qwen.tiktoken"), ("chatglm2-6b", "tokenizer.model")])
def test_a_broken_vocabulary_is_named(variant, name, tmp_path):
    path = copy_of(variant, tmp_path / "model") / name
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match=name):
        lmkin.get_model_tokenizer(path.parent, load_model=False)


def test_llama2_chat_format_is_metas(tmp_path):
    folder = write_llama(tmp_path)
    encode = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode
    tokenizer = lmkin.get_model_tokenizer("llama2-7b-chat", load_model=False, model_dir=folder)[1]
    messages = [{"role": "system", "content": "Be brief."}, *CONVERSATION[:3]]
    first = encode("[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nAsk one [/INST] First reply ")
    wanted = [1, *first, 2, 1, *encode("[INST] Ask two [/INST]")]
    assert tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"] == wanted
    assert lmkin.get_model_tokenizer("llama2-7b", load_model=False, model_dir=folder)[1].chat_template is None


def test_llama2_saved_by_transformers_still_gets_sentencepieces_ids(tmp_path):
    from transformers import AutoTokenizer

    folder = write_llama(tmp_path)
    wanted = [1, *sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(" the end")]
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    assert lmkin.get_model_tokenizer("llama2-7b", load_model=False, model_dir=folder)[1].encode(" the end") == wanted
    (folder / "tokenizer.model").unlink(missing_ok=True)
    assert lmkin.get_model_tokenizer("llama2-7b", load_model=False, model_dir=folder)[1].encode(" the end") == wanted


@pytest.mark.parametrize("variant", ["baichuan-7b", "chatglm2-6b", "qwen-7b"])
def test_a_new_pad_token_survives_saving(variant, tmp_path):
    folder = copy_of(variant, tmp_path / "model")
    tokenizer = lmkin.get_model_tokenizer(folder, load_model=False)[1]
    tokenizer.add_special_tokens({"pad_token": "<mine>"})
    tokenizer.save_pretrained(folder)
    assert lmkin.get_model_tokenizer(folder, load_model=False)[1].pad_token_id == len(tokenizer) - 1
