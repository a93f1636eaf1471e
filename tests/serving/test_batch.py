"""`lmkin batch`."""

import json
import shutil
from functools import partial

import pytest

import lmkin
from lmkin.batching.job import _digest, _identity
from lmkin.batching.journal import Journal
from lmkin.chat import Conversation
from lmkin.data.prompts import read_prompts
from tests.generation.support import TEMPLATE, write_chat_model
from tests.serving.support import CITY, writing
from tests.support import edit_json

RECORDS = [
    {"ID": 7, "Prompt": "the cat " * 9, "score": 1.5, "tags": ["é", None]},
    {"messages": [{"role": "system", "content": "Brief."}, {"role": "user", "content": "Hello"}]},
    {"instruction": "Hello", "output": "An answer that the model must not see."},
    *({"question": f"the {number}"} for number in range(5)),
]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    return tmp_path / "in.jsonl"


def records(path):
    return [json.loads(line) for line in path.read_text("utf-8").split("\n")[:-1]]


@pytest.mark.parametrize("low_bit", [None, "sym_int4"])
def test_each_record_comes_back_in_order_with_the_reply_that_chat_gives(run_cli, base, data, tmp_path, low_bit):
    out = tmp_path / "out.jsonl"
    options = ["--max-new-tokens", 6, "--parallel", 3, *(["--low-bit", low_bit] if low_bit else [])]
    status, _, error = run_cli("batch", base, data, out, *options)
    assert status == 0 and "8 of 8" in error
    written = records(out)
    assert [{key: value for key, value in one.items() if not key.startswith("reply")} for one in written] == RECORDS
    for place, text, system in (
        (0, "the cat " * 9, None),
        (1, "Hello", "Brief."),
        (2, "Hello", None),
        (7, "the 4", None),
    ):
        conversation = Conversation.open(base, low_bit=low_bit, system=system)
        reply = conversation.reply(text, max_new_tokens=6)
        assert (written[place]["reply"], written[place]["reply_finish_reason"]) == (reply.text, reply.finish)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]
    assert "--overwrite" in run_cli("batch", base, data, out)[2]


def test_a_run_that_was_killed_goes_on_where_it_stopped(base, data, tmp_path, monkeypatch):
    options = {"max_new_tokens": 6, "temperature": 1.0, "seed": 5, "parallel": 2}
    expected, out = records(lmkin.batch(base, data, tmp_path / "whole.jsonl", **options)), tmp_path / "out.jsonl"
    added, add = [], Journal.add

    def add_until_killed(journal, index, fields):
        if len(added) == 3 and not journal.path.read_bytes().endswith(b"[5, {"):
            journal.path.write_bytes(journal.path.read_bytes() + b"[5, {")
            raise KeyboardInterrupt
        added.append(index)
        add(journal, index, fields)

    monkeypatch.setattr(Journal, "add", add_until_killed)
    with pytest.raises(KeyboardInterrupt):
        lmkin.batch(base, data, out, **options)
    assert not out.exists()
    with pytest.raises(ValueError, match="another model, input or options"):
        lmkin.batch(base, data, out, **options | {"seed": 6})
    assert records(lmkin.batch(base, data, out, **options | {"parallel": 5})) == expected
    assert sorted(added) == list(range(8))


@pytest.mark.parametrize(("value", "cause"), [('"\\ud800"', "surrogate"), ("[" * 130 + "]" * 130, "nested")])
def test_a_call_that_cannot_be_used_holds_up_no_other_record(run_cli, base, agent, data, monkeypatch, value, cause):
    call = f'<tool_call>\n{{"name": "weather", "arguments": {{"city": {value}}}}}\n</tool_call>'
    monkeypatch.setattr("lmkin.generation.opening.open_models", lambda *_, **__: [writing(agent, call)])
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    data.write_text(json.dumps(RECORDS[1] | {"tools": tools}) + "\n" + json.dumps(RECORDS[1]))
    status, _, error = run_cli("batch", base, data, out := data.with_name("out.jsonl"), "--parallel=1")
    assert status == 0 and "1 of 2 records; 1 failed" in error
    failed, answered = records(out)
    assert failed["reply_finish_reason"] == "error" and cause in failed["reply_error"]
    assert answered["reply_finish_reason"] == "stop" and "reply_error" not in answered


def test_the_whole_file_is_checked_before_anything_is_answered(run_cli, base, data, tmp_path):
    good, out = data.read_text(), tmp_path / "out.jsonl"
    for last, message in (
        ("{broken", "JSON"),
        ('{"prompt": "%s"}' % ("the " * 300), "tokens"),
        ('{"prompt": "a", "reply": "b"}', "reply"),
        ('{"prompt": "a", "reply_finish_reason": "b"}', "reply_finish_reason"),
    ):
        data.write_text(good + last)
        status, _, error = run_cli("batch", base, data, out)
        assert status == 1 and "line 9" in error and message in error
        assert list(tmp_path.iterdir()) == [data]
    assert "is the input" in run_cli("batch", base, data, data, "--overwrite")[2]
    for name in ("out.csv", "out.jsonl.gz"):
        assert f"call it {out}." in run_cli("batch", base, data, tmp_path / name)[2]
    assert "must be a file" in run_cli("batch", base, data, "-")[2]


@pytest.mark.parametrize("function", [{}, {"name": 5}, {"name": ""}, []])
def test_a_tool_without_a_name_is_found_by_the_check(run_cli, base, data, tmp_path, function):
    model = shutil.copytree(base, tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}" + TEMPLATE
    )
    data.write_text(
        data.read_text() + json.dumps({"prompt": "a", "tools": [{"type": "function", "function": function}]})
    )
    status, _, error = run_cli("batch", model, data, tmp_path / "out.jsonl", "--parallel=1", "--max-new-tokens=1")
    assert status == 1 and "line 9" in error and "name" in error and not list(tmp_path.glob("out*"))


def test_replies_run_to_the_end_of_the_context_and_say_how_they_ended(tmp_path, data):
    model = write_chat_model(tmp_path / "model", max_position_embeddings=700)
    data.write_text('{"prompt": "Hello"}')
    for settings, finish in (({"sequence_bias": [[[2], 99.0]]}, "stop"), ({"min_new_tokens": 1000}, "length")):
        edit_json(model / "generation_config.json", **settings)
        (written,) = records(lmkin.batch(model, data, tmp_path / "out.jsonl", low_bit="sym_int8", overwrite=True))
        expected = Conversation.open(model, low_bit="sym_int8").reply("Hello", max_new_tokens=700)
        assert (written["reply"], written["reply_finish_reason"]) == (expected.text, finish)
    assert len(expected.token_ids) > 600


def test_the_place_of_the_unfinished_replies_costs_no_file(run_cli, base, data, tmp_path):
    out, unfinished, text = tmp_path / "out", tmp_path / "out.unfinished", data.read_text()
    for make in (unfinished.symlink_to, unfinished.hardlink_to, partial(shutil.copy, dst=unfinished)):
        make(data)
        for source in (unfinished, data):
            status, _, error = run_cli("batch", base, source, out, "--overwrite")
            assert status == 1 and ("is the input" in error or "in the way" in error)
            assert unfinished.read_text() == data.read_text() == text
        unfinished.unlink()
    unfinished.write_text('{"lmkin_batch": "", "version": 3}\n')
    assert "Upgrade lmkin" in run_cli("batch", base, data, out)[2]


def test_a_released_run_with_the_default_limit_goes_on_and_its_cut_replies_are_written_again(base, data, tmp_path):
    out, loading = tmp_path / "out.jsonl", dict.fromkeys(("low_bit", "dtype", "hub", "revision", "model_dir"))
    data.write_text('{"prompt": "a"}\n' * 2)
    run = _digest([{}, None, 512, None, loading, _identity(base), None, None], read_prompts(data))
    lines = [{"lmkin_batch": run}, [0, {"reply": "Kept."}], [1, {"reply": " the" * 512}]]
    (tmp_path / "out.jsonl.unfinished").write_text("".join(json.dumps(line) + "\n" for line in lines))
    kept, again = records(lmkin.batch(base, data, out))
    assert kept == {"prompt": "a", "reply": "Kept.", "reply_finish_reason": "stop"}
    assert again["reply"] == Conversation.open(base).reply("a").text


def test_a_table_from_a_spreadsheet(base, tmp_path):
    (tmp_path / "in.csv").write_bytes("Nr;Question\r\n1;Hello\r\n\r\n2;你好\r\n".encode("utf-8-sig"))
    written = records(lmkin.batch(base, tmp_path / "in.csv", tmp_path / "out.jsonl", max_new_tokens=2))
    assert [list(one.items())[:2] for one in written] == [
        [("Nr", "1"), ("Question", "Hello")],
        [("Nr", "2"), ("Question", "你好")],
    ]


def test_the_output_replaces_no_file_of_the_model_or_the_adapter(run_cli, base, adapters, data, tmp_path):
    model, adapter = shutil.copytree(base, tmp_path / "model"), shutil.copytree(adapters["plain"], tmp_path / "adapter")
    for file in (model / "model.safetensors", adapter / "adapter_config.json"):
        before = file.read_bytes()
        status, _, error = run_cli("batch", model, data, file, "--adapter", adapter, "--overwrite")
        assert status == 1 and "the input" in error and file.read_bytes() == before


def test_a_test_set_may_hold_answers_that_are_no_text(base, data, tmp_path):
    given = [{"question": "Hello", "answer": answer} for answer in ("a", True, ["a", "b"], [1], {"text": ["a"]})]
    data.write_text("".join(json.dumps(record) + "\n" for record in given))
    written = records(lmkin.batch(base, data, tmp_path / "out.jsonl", max_new_tokens=3))
    assert written == [written[0] | record for record in given]


@pytest.mark.parametrize("text", ['{"prompt": "a", "reply": 0}', "prompt,note,note\na,first,second"])
def test_no_field_is_lost_in_silence(run_cli, base, data, tmp_path, text):
    data.write_text(text)
    status, _, error = run_cli("batch", base, data, tmp_path / "out.jsonl")
    assert status == 1 and "rename" in error


def test_numbers_keep_their_digits_and_fields_outside_the_prompt_are_named(run_cli, base, data, tmp_path):
    fields = '"question": "Hello", "version": 1.10, "choices": [{"id": 0.12345678901234567890123}, 1e999]'
    data.write_text("{" + fields + "}")
    status, _, error = run_cli("batch", base, data, tmp_path / "out.jsonl", "--max-new-tokens", 1)
    assert status == 0 and "does not see: 'choices', 'version'" in error
    assert (tmp_path / "out.jsonl").read_text("utf-8").startswith("{" + fields + ', "reply": ')


def test_a_column_that_json_cannot_hold_is_named(run_cli, base, tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"question": ["a"], "image": [b"\xff"]}), tmp_path / "in.parquet")
    status, _, error = run_cli("batch", base, tmp_path / "in.parquet", tmp_path / "out.jsonl")
    assert status == 1 and "'image'" in error


def test_held_out_questions_come_before_those_for_training(base, tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_dict({"question": [name]}) for name in ("train", "validation")}
    datasets.DatasetDict(splits).save_to_disk(str(tmp_path / "set"))
    (written,) = records(lmkin.batch(base, tmp_path / "set", tmp_path / "out.jsonl", max_new_tokens=1))
    assert written["question"] == "validation"
