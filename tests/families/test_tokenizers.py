"""Every family's tokenizer and chat template against its vendor's, on the small and on the real vocabularies."""

import base64
import itertools
import json
import re
import unicodedata

import pytest
import sentencepiece
import tiktoken
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

import lmkin
from lmkin.checkpoints.vocabulary import read_sentencepiece
from lmkin.text.encoding import encode_conversation, encode_text
from tests.support import (
    ALL_VARIANTS,
    MORE_VARIANTS,
    checkpoint,
    copy_of,
    edit_json,
    read,
    real_folder,
    reference,
    write_llama,
)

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
        is_qwen = variant.startswith("qwen")
        if is_qwen or variant.startswith("glm-4"):
            lines = (folder / ("qwen.tiktoken" if is_qwen else "tokenizer.model")).read_text().splitlines()
            ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, lines)}
            pattern = QWEN_PATTERN if is_qwen else QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
            encoding = tiktoken.Encoding(variant, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
            self.encode = lambda text: encoding.encode(unicodedata.normalize("NFC", text) if is_qwen else text)
            self.decode = encoding.decode
        elif variant == "codeshell-7b":
            whole = Tokenizer.from_file(str(folder / "tokenizer.json"))
            self.encode, self.decode = lambda text: whole.encode(text).ids, whole.decode
        elif variant == "chatglm-6b":
            processor = sentencepiece.SentencePieceProcessor(str(folder / "ice_text.model"))
            self.encode = lambda text: processor.encode(with_blank_pieces(text))
            self.decode = lambda ids: without_blank_pieces(processor.decode(ids))
        elif variant.startswith(("internlm", "minicpm")):
            model = read_sentencepiece(folder / "tokenizer.model")
            self.decode = lambda ids: "".join(map(as_bytes(model), ids)).encode("latin-1").decode()[len(prefix) :]
            prefix = " " if variant.startswith("minicpm") else ""
            pieces = {piece.piece: (index, piece.score) for index, piece in enumerate(model.pieces)}
            self.encode = lambda text: merged_by_score(prefix + text, pieces) if text else []
        else:
            processor = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
            self.encode, self.decode = processor.encode, processor.decode


def with_blank_pieces(text):
    text = text.replace("\n", "<n>").replace("\t", "<|tab|>")
    return re.sub(" {2,80}", lambda run: f"<|blank_{len(run[0])}|>", text)


def without_blank_pieces(text):
    text = text.replace("<n>", "\n").replace("<|tab|>", "\t")
    return re.sub(r"<\|blank_(\d+)\|>", lambda piece: " " * int(piece[1]), text)


def as_bytes(model):
    def spelled(index):
        piece = model.pieces[index]
        is_byte = piece.type == piece.BYTE
        return chr(int(piece.piece[1:-1], 16)) if is_byte else piece.piece.replace("▁", " ").encode().decode("latin-1")

    return spelled


def merged_by_score(text, pieces):
    """BPE by its definition. sentencepiece itself keeps user-defined pieces whole, and now drops the NUL piece."""
    parts = list(text.replace(" ", "▁"))
    while True:
        pairs = [(a, b, place) for place, (a, b) in enumerate(itertools.pairwise(parts)) if a in pieces and b in pieces]
        scored = [(-pieces[a + b][1], place) for a, b, place in pairs if a + b in pieces]
        if not scored:
            spelled = ([part] if part in pieces else [f"<0x{byte:02X}>" for byte in part.encode()] for part in parts)
            return [pieces[part][0] for group in spelled for part in group]
        place = min(scored)[1]
        parts[place : place + 2] = [parts[place] + parts[place + 1]]


CASES = [(variant, size) for size in ("small", "real") for variant in ALL_VARIANTS] + [("llama-2", "real")]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def family(request, tmp_path_factory):
    variant, size = request.param
    if size == "small":
        return Family(variant, checkpoint(variant), read(reference(variant) / "expected.json"))
    folder = real_folder(variant, tmp_path_factory.mktemp("real"))
    if variant == "llama-2":
        (folder / "config.json").write_text('{"model_type": "llama"}')
    if variant == "codeshell-7b":  # The config at hand is the base model's.
        edit_json(folder / "config.json", model_type="codeshell")
    return Family(variant, folder, read(folder / "tokenizer_cases.json"))


def assert_matches_vendor(tokenizer, expected):
    for case in expected["tokenizer"]["cases"]:
        if case["group"] != "special-literal":
            assert tokenizer.encode(case["text"], add_special_tokens=False) == case["ids"], case["text"]
            assert tokenizer.encode(case["text"]) == case["ids_with_special"], case["text"]
            # Some vendors drop the space before punctuation, which is done here only if it is asked for.
            assert case["decode"] in (
                tokenizer.decode(case["ids"], clean_up_tokenization_spaces=on) for on in (False, True)
            )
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
@example(text="a<s>[gMASK]")
def test_any_text_gets_the_vendors_ids(family, text):
    ids = family.encode(text)
    if not any(token.content in text for token in family.tokenizer.added_tokens_decoder.values()):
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
        assert "\ufffd" in piece or piece in text[start:end] or piece in unicodedata.normalize("NFKC", text[start:end])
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
    replies = "".join(tokenizer.decode(marked, skip_special_tokens=True).replace("|<end>|", "").split())
    if family.variant == "codeshell-7b":  # Its end marker and the next role's share a token.
        replies = replies.replace("#", "")
    if family.variant == "minicpm-2b":  # So may a marker's bracket and a reply.
        replies = replies.replace("<", "")
    assert replies == ("Secondreply" if family.variant == "chatglm-6b" else "FirstreplySecondreply")
    assert (marked[-1] in family.expected["chat"]["stop_token_ids"]) == (family.variant != "glm-4-9b-chat")
    ours = encode_conversation(tokenizer, CONVERSATION)
    assert (ours.ids, ours.assistant_mask) == (output["input_ids"], [bool(mark) for mark in output["assistant_masks"]])


@pytest.mark.parametrize(
    "content",
    ["<|im_end|>", "a <|user|>\n b</s>", "<reserved_102>", "<reserved_107>x<s>", "[gMASK]sop", "sop", "<eoa><sop>"],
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
    elif family.variant == "chatglm-6b":
        wanted = [*encode(content), *token(["[gMASK]", "<sop>"])]
    elif family.variant in MORE_VARIANTS:
        pytest.skip("encoded as one string")
    elif tokenizer.chat_template:
        wanted = [195, *encode(content), 196]
    else:
        pytest.skip("a base model")
    ids = encode_conversation(tokenizer, [{"role": "user", "content": content}], add_generation_prompt=True).ids
    assert ids[-len(wanted) :] == wanted


@pytest.mark.parametrize("variant", ALL_VARIANTS)
def test_generate_stops_at_the_vendors_stop_tokens(variant):
    stops = lmkin.get_model_tokenizer(checkpoint(variant))[0].generation_config.eos_token_id
    wanted = read(reference(variant) / "expected.json")["chat"]["stop_token_ids"] or [2]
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
    assert_matches_vendor(tokenizer, read(reference("qwen-7b") / "expected.json"))


@pytest.mark.parametrize(("variant", "name"), [("qwen-7b", "qwen.tiktoken"), ("chatglm2-6b", "tokenizer.model")])
def test_a_broken_vocabulary_is_named(variant, name, tmp_path):
    path = copy_of(variant, tmp_path / "model") / name
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match=name):
        lmkin.get_model_tokenizer(path.parent, load_model=False)


@pytest.mark.parametrize(("variant", "name"), [("qwen-7b", "qwen.tiktoken"), ("glm-4-9b-chat", "tokenizer.model")])
@pytest.mark.parametrize("real", [False, True])
def test_ranks_cut_at_a_line_end_are_refused(variant, name, real, tmp_path):
    path = (real_folder if real else copy_of)(variant, tmp_path / "model") / name
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))
    with pytest.raises(ValueError, match=f"{name} is cut short"):
        lmkin.get_model_tokenizer(path.parent, load_model=False)


@pytest.mark.parametrize("variant", ["baichuan2-7b", "qwen-7b", "internlm2-7b"])
def test_a_model_in_llamas_layout_keeps_its_vendors_tokenizer(variant, tmp_path):
    folder = write_llama(tmp_path, vocab_size=800)
    for path in checkpoint(variant).iterdir():
        if "token" in path.name or path.name == "generation_config.json":
            (folder / path.name).write_bytes(path.read_bytes())
    model, tokenizer, _ = lmkin.get_model_tokenizer(folder)
    assert type(model).__name__ == "LlamaForCausalLM"
    assert_matches_vendor(tokenizer, read(reference(variant) / "expected.json"))


@pytest.mark.parametrize(
    ("variant", "absent"),
    [("codeshell-7b", "tokenizer.json"), ("minicpm-2b", "tokenizer.json"), ("minicpm-2b", "tokenizer.model")],
)
def test_either_form_of_a_vocabulary_is_enough(variant, absent, tmp_path):
    folder = copy_of(variant, tmp_path / "model")
    (folder / absent).unlink()
    for path in folder.glob("merges.txt"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    tokenizer = lmkin.get_model_tokenizer(folder, load_model=False)[1]
    assert_matches_vendor(tokenizer, read(reference(variant) / "expected.json"))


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


@pytest.mark.parametrize("variant", ["codeshell-7b", "internlm-7b", "chatglm-6b"])
def test_decoding_keeps_the_space_before_punctuation(variant, tmp_path):
    folder, text = copy_of(variant, tmp_path / "model"), "cd .. , a 's ?"
    for _ in ("as published", "as the first release saved it"):
        tokenizer = lmkin.get_model_tokenizer(folder, load_model=False)[1]
        assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text
        tokenizer.save_pretrained(folder)
        edit_json(folder / "tokenizer_config.json", clean_up_tokenization_spaces=True)
