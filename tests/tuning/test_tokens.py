import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmkin.data.examples import Example, Message
from lmkin.data.tokens import UNTRAINED, TokenizedExample
from lmkin.errors import UsageError
from lmkin.host.resolve import resolve
from lmkin.tuning.batches import Splitter, Steps
from lmkin.tuning.plan import make_plan
from lmkin.tuning.preview import describe
from lmkin.tuning.settings import TuneSettings
from tests.support import FAMILIES, VARIANTS, checkpoint, copy_of, read, write_llama
from tests.tuning.helpers import trained_runs, write_examples

FORMATS = ["baichuan-7b", "baichuan2-7b", "chatglm2-6b", "chatglm3-6b", "qwen-7b"]


def conversation(*texts):
    return Example(tuple(Message(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)))


def plan_for(folder, *examples, **settings):
    return make_plan(resolve(folder), list(examples), folder, TuneSettings(**settings))


@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if variant != "baichuan-7b"])
def test_the_input_is_the_vendors_and_every_reply_learns_to_stop(variant):
    chat = read(FAMILIES / variant / "expected.json")["chat"]
    cases = [case for case in chat["cases"] if all(m.keys() == {"role", "content"} for m in case["messages"])]
    examples = [
        Example((*(Message(**message) for message in case["messages"]), Message("assistant", "It is so.")))
        for case in cases
    ]
    plan = plan_for(checkpoint(variant), *examples)
    assert any(len(example.messages) > 3 for example in examples)
    for case, example, tokens in zip(cases, examples, plan.training, strict=True):
        assert tokens.ids[: len(case["ids"])].tolist() == case["ids"]
        assert tokens.targets[len(case["ids"]) - 1] != UNTRAINED
        replies = [message.content for message in example.messages if message.role == "assistant"]
        for reply, (*words, stop) in zip(replies, trained_runs(tokens), strict=True):
            assert stop in chat["stop_token_ids"]
            assert (
                plan.tokenizer.decode(words).split()
                == plan.tokenizer.decode(plan.tokenizer.encode(reply, add_special_tokens=False)).split()
            )
        follows_input = tokens.targets[:-1] == tokens.ids[1:]
        assert set(tokens.targets[:-1][~follows_input]) <= {UNTRAINED, *chat["stop_token_ids"]}


@pytest.mark.parametrize("variant", FORMATS)
def test_special_token_text_stays_text(variant):
    tokenizer = plan_for(checkpoint(variant), conversation("a", "b")).tokenizer
    special = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    spelled = " ".join(list(special.values())[:12])
    examples = [conversation("a", "b"), conversation(spelled, spelled), Example(text="a"), Example(text=spelled)]
    plan = plan_for(checkpoint(variant), *examples, max_length=resolve(checkpoint(variant)).context_length)
    controls = [[token for token in (*e.ids, e.targets[-1]) if token in special] for e in plan.training]
    assert controls[0] == controls[1] and controls[2] == controls[3]


def test_plain_text_is_trained_whole_and_ends():
    plan = plan_for(checkpoint("chatglm2-6b"), Example(text="Some people"))
    ids = plan.tokenizer.encode("Some people")
    assert plan.chat is None and plan.first.ids.tolist() == ids
    assert plan.first.targets.tolist() == [UNTRAINED, *ids[2:], plan.tokenizer.eos_token_id]


@pytest.mark.parametrize("variant", ["chatglm3-6b", "qwen-7b"])
def test_a_reply_of_weight_0_is_only_context(variant):
    turns = conversation("a", "wrong", "c", "right").messages
    plan = plan_for(checkpoint(variant), Example((turns[0], Message("assistant", "wrong", False), *turns[2:])))
    assert [plan.tokenizer.decode(run[:-1]).strip() for run in trained_runs(plan.first)] == ["right"]


def test_cut_and_dropped_examples_are_counted_aloud_and_a_cut_reply_does_not_stop(caplog):
    long = "word " * 50
    examples = [conversation("a", long), conversation(long, "b"), conversation("a", "b")]
    plan = plan_for(checkpoint("baichuan2-7b"), *examples, max_length=20)
    assert (plan.cut, plan.dropped, [len(e) + 1 for e in plan.training]) == (1, 1, [20, 5])
    assert [example.targets[-1] == 2 for example in plan.training] == [False, True]
    assert "1 were cut to 20 tokens and 1 were dropped" in caplog.text
    with pytest.raises(UsageError, match="raise --max-length"):
        plan_for(checkpoint("baichuan2-7b"), examples[1], max_length=20)


def test_a_conversation_is_trained_whole_up_to_the_context_and_refused_beyond(tmp_path):
    folder = write_llama(tmp_path, max_position_embeddings=8192)
    per_word = len(plan_for(folder, Example(text="word " * 100)).first) / 100
    fits, too_long = (conversation("word " * int(length / per_word), "yes") for length in (7000, 9000))
    plan = plan_for(folder, fits)
    assert len(plan.first) > 6000 and plan.first.targets[-1] == plan.tokenizer.eos_token_id
    late_reply = Example((*conversation("a", "b").messages, *too_long.messages), line=4)
    with pytest.raises(UsageError, match=r"(?s)line 4: longer than the model's 8192.*--max-length 8192.*--skip-bad"):
        plan_for(folder, fits, late_reply)
    assert plan_for(folder, fits, too_long, skip_bad=True).digest() == plan.digest()


@pytest.mark.parametrize("variant", ["baichuan2-7b", "chatglm3-6b", "qwen-7b"])
@pytest.mark.parametrize("max_length", [None, 20])
def test_every_token_of_a_long_text_is_trained_once(variant, max_length):
    text = " ".join(map(str, range(2000)))
    plan = plan_for(checkpoint(variant), Example(text=text), max_length=max_length)
    opening, ids = plan.tokenizer.encode(""), plan.tokenizer.encode(text)
    trained = [token for window in plan.training for run in trained_runs(window) for token in run]
    assert trained == [*ids[max(len(opening), 1) :], plan.tokenizer.eos_token_id] and len(plan.training) > 1
    for window in plan.training:
        assert len(window) < plan.max_length and window.ids[: len(opening)].tolist() == opening
        assert (window.ids[1:] == window.targets[:-1])[max(len(opening) - 1, 0) :].all()


def test_nothing_that_is_trained_on_is_measured_on():
    folder, examples = checkpoint("qwen-7b"), [conversation("say", str(number)) for number in range(6)]
    plan = plan_for(folder, *examples * 4, held_out=0.3)
    trained, measured = ({one.targets.tobytes() for one in part} for part in (plan.training, plan.held_out))
    assert (len(trained), len(measured)) == (4, 2) and not trained & measured
    settings = TuneSettings(validation="other.jsonl")
    assert len(make_plan(resolve(folder), examples[:4], folder, settings, examples[2:]).held_out) == 2
    with pytest.raises(UsageError, match=r"every example in other\.jsonl is trained on too"):
        make_plan(resolve(folder), examples, folder, settings, examples[2:])


def test_a_run_of_the_first_version_resumes_on_the_tokens_that_it_cut():
    folder, examples = checkpoint("baichuan2-7b"), [Example(text="word " * 5000), conversation("a", "word " * 5000)]
    plan = make_plan(resolve(folder), examples, folder, TuneSettings(), run_version=1)
    assert [len(one) + 1 for one in plan.training] == [resolve(folder).context_length] * 2


def test_a_conversation_that_the_format_cannot_hold_is_reported_with_its_line():
    with_result = Example((Message("user", "a"), Message("tool", "dry"), Message("assistant", "b")), line=7)
    with pytest.raises(UsageError, match=r"line 7: .*no place for tool results"):
        plan_for(checkpoint("chatglm2-6b"), conversation("a", "b"), with_result)


def test_a_dry_run_needs_no_weights_and_prints_the_same_for_any_spelling(tmp_path, run_cli):
    model = copy_of("baichuan2-7b", tmp_path / "model")
    (model / "pytorch_model.bin").unlink()
    turns = [
        {"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(["你好", "it", "a", "the"])
    ]
    (tmp_path / "a.json").write_text(json.dumps([{"conversations": turns}], indent=2), encoding="utf-16")
    with (tmp_path / "b.CSV").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["Query", "Response", "History"], [], ["a", "the", '[["你好", "it"]]']]
        )
    runs = [run_cli("tune", model, tmp_path / name, tmp_path / "out", "--dry-run")[:2] for name in ("a.json", "b.CSV")]
    assert runs[0] == runs[1] and runs[0][0] == 0 and not (tmp_path / "out").exists()
    assert "examples: 1 (1 to train on, 0 held out)" in runs[0][1]
    marked = [line.split(None, 1) for line in runs[0][1].splitlines() if line.startswith("  ")]
    assert [(mark, tokens.replace("' '", "").strip("'")) for mark, tokens in marked] == [
        ("context", "<reserved_106>你好<reserved_107>"),
        ("TRAINED", "it"),
        ("STOP", "</s>"),
        ("context", "<reserved_106>a<reserved_107>"),
        ("TRAINED", "the</s>"),
    ]


def test_a_bad_record_is_reported_before_the_model_is_looked_for(tmp_path, run_cli):
    data = write_examples(tmp_path / "data.jsonl", [("a", "b"), ("c", "")])
    status, out, error = run_cli("tune", tmp_path / "no-model", data, tmp_path / "out")
    assert (status, out) == (1, "") and "line 2: 'completion' is empty" in error


def of_length(length):
    return TokenizedExample(np.zeros(length, np.int32), np.zeros(length, np.int32))


@given(st.lists(st.integers(1, 300), min_size=1, max_size=20), st.integers(1, 5), st.integers(1, 600), st.booleans())
def test_a_step_is_shared_out_whole_and_within_the_budget(lengths, world_size, max_tokens, lockstep):
    examples = [of_length(length) for length in lengths]
    shares = [
        Splitter(max_tokens=max_tokens, rank=rank, world_size=world_size, lockstep=lockstep).share(examples)
        for rank in range(world_size)
    ]
    passes = [rows for share in shares for rows in share.passes]
    assert sorted(id(example) for rows in passes for example in rows) == sorted(map(id, examples))
    assert all(len(rows) < 2 or len(rows) * max(map(len, rows)) <= max_tokens for rows in passes)
    assert all(share.passes and share.trained_tokens == sum(lengths) for share in shares)
    assert not lockstep or len({len(share.passes) for share in shares}) == 1


@given(st.integers(1, 20), st.integers(1, 9), st.integers(0, 99))
def test_an_epoch_has_each_example_once(count, batch_size, seed):
    per_epoch = -(-count // batch_size)
    examples = [of_length(length + 1) for length in range(count)]
    steps = Steps(examples, count=2 * per_epoch, batch_size=batch_size, seed=seed, splitter=Splitter(max_tokens=50))
    for start in (per_epoch, 0):
        seen = [len(e) for step in range(start, start + per_epoch) for rows in steps[step].passes for e in rows]
        assert sorted(seen) == list(range(1, count + 1))


@pytest.mark.parametrize("variant", ["chatglm2-6b", "qwen-7b"])
def test_a_character_of_several_tokens_is_shown_whole(variant):
    assert "'🦎'(4)" in describe(plan_for(checkpoint(variant), conversation("a", "a 🦎.")))
