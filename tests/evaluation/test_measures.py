"""`lmkin eval` against transformers' own loss, real generation and plain formulas."""

import gzip
import json
import math
import tracemalloc

import numpy as np
import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lmkin
from lmkin.checkpoints import textfile
from lmkin.data.corpus import Examples, PlainText, open_corpus
from lmkin.data.tokens import UNTRAINED
from lmkin.engine.decoder import NativeDecoder
from lmkin.evaluation.replies import ReplyJudge
from lmkin.evaluation.sequences import Sequence, text_sequences
from lmkin.generation.transformers_backend import TransformersBackend
from lmkin.lowbit import AutoModelForCausalLM
from tests.support import checkpoint, edit_json, write_llama

TEXT = "The cat sat on the mat.\n\nThen it rained, and 你好 said the dog."
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role + ':\\n' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
PAIRS = [("say cat", "the cat"), ("say dog", "a dog sat"), ("and now say nothing at all", "no"), ("count", "one two")]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("llama"))
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


def close_to(values, rel):
    return pytest.approx({key: float(value) for key, value in values.items()}, rel=rel)


def load(folder):
    return lmkin.get_model_tokenizer(folder, "float32", device_map="cpu")[:2]


def labelled(tokenizer, question, answer):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    ids = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"]])
    return ids, ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100), len(prompt)


@pytest.mark.parametrize("variant", [None, "baichuan2-13b", "chatglm2-6b", "qwen-7b"])
@torch.no_grad()
def test_perplexity_is_that_of_the_models_own_loss(variant, llama, text):
    folder = checkpoint(variant) if variant else llama
    model, tokenizer = load(folder)
    text.write_text(short := "the cat sat on a mat")
    ids = tokenizer(short, return_tensors="pt").input_ids
    opening = max(len(tokenizer("").input_ids), 1)
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < opening, -100)
    logits = model(ids).logits[0, :-1]
    # Baichuan 2's own loss has a term for training in it.
    loss = torch.nn.functional.cross_entropy(logits, labels[0, 1:]) if variant else model(ids, labels=labels).loss
    result = lmkin.evaluate(folder, text)
    assert result == close_to({"tokens": ids.shape[1] - opening, "loss": loss, "perplexity": loss.exp()}, rel=1e-5)


@torch.no_grad()
def test_a_reference_gets_neither_the_adapter_nor_the_rounding(llama, text, tmp_path, run_cli):
    model, tokenizer = load(llama)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    wanted = model(ids, labels=ids)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    (tuned := peft.get_peft_model(model, config).eval()).save_pretrained(tmp_path / "adapter")
    packed = AutoModelForCausalLM.from_pretrained(llama, load_in_low_bit="sym_int4")
    for other, options in [(tuned, ["--adapter", tmp_path / "adapter"]), (packed, ["--low-bit", "sym_int4"])]:
        status, out, _ = run_cli("eval", llama, text, *options, "--reference", llama, "--json")
        found = other(ids, labels=ids)
        first, second = (one.logits[0, :-1].double().log_softmax(1) for one in (wanted, found))
        expected = {
            "tokens": ids.shape[1] - 1,
            "loss": found.loss,
            "perplexity": found.loss.exp(),
            "reference_perplexity": wanted.loss.exp(),
            "kl": (first.exp() * (first - second)).sum(1).mean(),
            "top1_agreement": (first.argmax(1) == second.argmax(1)).double().mean(),
        }
        assert (status, json.loads(out)) == (0, close_to(expected, rel=1e-4 if other is tuned else 0.02))
    out = run_cli("eval", llama, text, "--reference", llama)[1]
    assert [line.split("  ")[-1].strip() for line in out.splitlines()[-2:]] == ["0.00000", "100.0%"]


def test_conversations_give_the_loss_of_the_replies_and_the_share_that_generation_reproduces(llama, tmp_path):
    model, tokenizer = load(llama)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for ids, labels, _ in [labelled(tokenizer, *pair) for pair in PAIRS[:3]] * 25:
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "taught")
    tokenizer.save_pretrained(tmp_path / "taught")
    pairs = [*PAIRS, ("say dog", "a dog")]  # The model goes on where this reply ends.
    (tmp_path / "data.csv").write_text("\n".join(map(",".join, [("prompt", "completion"), *pairs])))
    total, tokens, matches = 0.0, 0, 0
    for question, answer in pairs:
        ids, labels, start = labelled(tokenizer, question, answer)
        total, tokens = total + model(ids, labels=labels).loss.item() * (count := ids.shape[1] - start), tokens + count
        written = model.generate(ids[:, :start], do_sample=False, max_new_tokens=20)[0, start:]
        matches += tokenizer.decode(written, skip_special_tokens=True).strip() == answer
    assert matches == 3
    loss = total / tokens
    expected = {"tokens": tokens, "loss": loss, "perplexity": math.exp(loss), "replies": 5, "exact_match": 3 / 5}
    assert lmkin.evaluate(tmp_path / "taught", tmp_path / "data.csv") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("spelled", "is_match"), [("the", True), ("▁the▁", True), ("th", False), ("then", False), ("▁" * 60, False)]
)
def test_a_reply_matches_however_the_model_spells_it(spelled, is_match, llama):
    tokenizer = load(llama)[1]
    reply, script = tokenizer.encode("the", add_special_tokens=False), tokenizer.convert_tokens_to_ids(list(spelled))
    assert script != reply

    def model(asked):
        ((ids, count),) = asked
        return [np.eye(len(tokenizer))[[*script, *[2] * 99][len(ids) - count : len(ids)]]]

    sequence = Sequence(np.array([1, *reply]), np.array([*reply, 2]))
    predicted = model([([1, *reply], len(reply) + 1)])[0].argmax(1)
    assert ReplyJudge(model, tokenizer, [2]).verdicts(sequence, predicted) == [is_match]


@pytest.mark.parametrize("variant", ["chatglm2-6b", "qwen-7b"])
def test_a_long_text_is_tokenised_as_a_whole_and_each_token_is_predicted_once(variant, tmp_path, monkeypatch):
    monkeypatch.setattr("lmkin.data.corpus._TOKENISED_AT_ONCE", 40)
    tokenizer = lmkin.get_model_tokenizer(checkpoint(variant), load_model=False)[1]
    words = st.sampled_from(["the ", "cat", " sat", "\n\n", "  ", "你好。", "12 ", "it's "])

    @settings(max_examples=20)
    @given(st.lists(words, min_size=30, max_size=90), st.integers(3, 50))
    def check(parts, max_length):
        (tmp_path / "text").write_text(whole := "a" + "".join(parts), encoding="utf-8")
        windows = list(text_sequences(PlainText(tmp_path / "text"), tokenizer, max_length))
        opening = max(len(tokenizer("").input_ids), 1)
        assert [t for one in windows for t in one.targets if t != UNTRAINED] == tokenizer(whole).input_ids[opening:]
        for one in windows:
            assert len(one.targets) == len(one.ids) < max_length
            assert one.ids[opening:].tolist() == one.targets[opening - 1 : -1].tolist()

    check()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_reads_the_same_in_pieces_however_it_was_saved(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(textfile, "_CHUNK_BYTES", 101)
    whole = "plain words\n" * 30 + "今天的天气很好，我们一起去公园散步吧。\n" * 30
    (tmp_path / "text.txt").write_bytes(whole.replace("\n", "\r\n").encode(encoding))
    assert "".join(open_corpus(tmp_path / "text.txt").pieces(50)) == whole


@pytest.mark.parametrize("line", ["some words on a line " * 20, json.dumps({"text": "some words on a line " * 200})])
def test_memory_does_not_grow_with_the_file(line, tmp_path):
    peaks = []
    for megabytes in (0.1, 4, 8):
        (tmp_path / "data").write_text(f"{line}\n" * int(megabytes * 2**20 / len(line)))
        tracemalloc.start()
        corpus = open_corpus(tmp_path / "data")
        assert sum(1 for _ in (corpus.examples() if isinstance(corpus, Examples) else corpus.pieces(1000))) > 1
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 2**20


@pytest.mark.parametrize(
    "content",
    [
        "Input, output\nA wren is a small bird with a loud song.\n",
        "Question;Answer\na;b",
        "[Verse 1]\nla la la",
        '{"prompt": "a"} is how a record opens',
        "text\nis what this is, and more",
    ],
)
@pytest.mark.parametrize("name", ["notes.txt", "NOTES.TXT", "notes.md"])
def test_a_text_file_is_prose_whatever_it_looks_like(content, name, tmp_path):
    (tmp_path / name).write_text(content)
    assert "".join(open_corpus(tmp_path / name).pieces(1000)) == content


@pytest.mark.parametrize(
    ("content", "kind"),
    [('{"prompt": "a", "completion": "b"}', Examples), ("Question;Answer\na;b", Examples), ("import os\n", PlainText)],
)
def test_under_another_name_the_content_tells_text_from_examples(content, kind, tmp_path):
    (tmp_path / "data").write_text(content)
    assert isinstance(open_corpus(tmp_path / "data"), kind)


def test_compressed_plain_text_is_refused_as_such(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"Some words."))
    with pytest.raises(lmkin.LmkinError, match="neither compressed nor piped"):
        open_corpus(tmp_path / "a.txt.gz")


def test_mistakes_get_one_message(llama, text, tmp_path, run_cli):
    (tmp_path / "image.png").write_bytes(b"PNG\0\1\2 and more\0")
    (tmp_path / "bad.jsonl").write_text('{"text": "fine"}\n{"prompt": "no reply"}\n')
    for arguments, cause in [
        ((tmp_path / "absent.txt",), "absent.txt"),
        ((tmp_path / "image.png",), "image.png"),
        ((tmp_path / "bad.jsonl",), "line 2"),
        ((text, "--reference", checkpoint("qwen-7b")), "another vocabulary"),
        ((text, "--max-length", 999), "256 positions"),
        ((text, "--max-length", 0), "at least 2"),
        ((text, "--low-bit", "int3"), "unknown low-bit type"),
    ]:
        status, out, err = run_cli("eval", llama, *arguments)
        assert (status, out, cause in err, "--skip-bad" in err) == (1, "", True, False), err


def test_a_file_is_judged_as_a_whole_wherever_a_long_record_stands(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("lmkin.evaluation.sequences._EXAMPLES_AT_ONCE", len(PAIRS))

    def measured(*pairs):
        path = tmp_path / "chats.jsonl"
        path.write_text("".join(json.dumps({"prompt": q, "completion": a}) + "\n" for q, a in pairs))
        return lmkin.evaluate(llama, path, dtype="float32")

    long, wanted = ("word " * 300, "no"), measured(*PAIRS)
    assert "too_long" not in wanted
    for pairs in ([*PAIRS, long], [long, *PAIRS]):
        assert measured(*pairs) == close_to({**wanted, "too_long": 1}, 1e-5)
    with pytest.raises(lmkin.LmkinError, match=r"no example in .* has a reply within its first 256"):
        measured(long)


def test_a_conversation_is_measured_whole_beyond_the_window_of_plain_text(llama, tmp_path, monkeypatch):
    (path := tmp_path / "chats.jsonl").write_text(json.dumps({"prompt": "the cat " * 10, "completion": TEXT}))
    wanted = lmkin.evaluate(llama, path, max_length=256)
    monkeypatch.setattr("lmkin.evaluation.measuring.DEFAULT_WINDOW", 16)
    assert lmkin.evaluate(llama, path) == wanted and wanted["replies"] == 1


def test_float64_measures_what_float32_does(llama, text):
    assert lmkin.evaluate(llama, text, dtype="float64") == close_to(lmkin.evaluate(llama, text, dtype="float32"), 1e-4)


@pytest.mark.parametrize(("fast_path", "steady"), [("1", True), ("0", True), ("0", False)])
def test_a_long_conversations_logits_come_in_pieces(llama, tmp_path, monkeypatch, fast_path, steady):
    turns = [{"role": role, "content": "the cat sat on it " * 3} for role in ("user", "assistant") * 3]
    (data := tmp_path / "long.jsonl").write_text(json.dumps({"messages": turns}))
    options = {"low_bit": "sym_int4" if fast_path == "1" else None, "reference": llama, "dtype": "float32"}
    monkeypatch.setenv("LMKIN_FAST_PATH", fast_path)
    whole, backend, sizes = (
        lmkin.evaluate(llama, data, **options),
        NativeDecoder if fast_path == "1" else TransformersBackend,
        [],
    )

    def step(self, feeds, step=backend.step):
        sizes.extend(feed.wanted for feed in feeds)
        return step(self, feeds)

    monkeypatch.setattr(backend, "step", step)
    monkeypatch.setattr("lmkin.evaluation.scoring._PIECE", 7)
    if not steady:
        monkeypatch.setattr("lmkin.generation.transformers_backend._steady_length", lambda _: 0)
    assert lmkin.evaluate(llama, data, **options) == pytest.approx(whole, rel=1e-4, abs=1e-6)
    assert (sizes[0] == 7) == steady
