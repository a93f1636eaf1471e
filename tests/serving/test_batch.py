"""`lmkin batch`."""

import json
import shutil

import pytest

import lmkin
from lmkin.batching.journal import Journal
from lmkin.chat import Conversation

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
    assert [{key: value for key, value in one.items() if key != "reply"} for one in written] == RECORDS
    for place, text, system in (
        (0, "the cat " * 9, None),
        (1, "Hello", "Brief."),
        (2, "Hello", None),
        (7, "the 4", None),
    ):
        conversation = Conversation.open(base, low_bit=low_bit, system=system)
        assert written[place]["reply"] == conversation.reply(text, max_new_tokens=6).text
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


def test_the_whole_file_is_checked_before_anything_is_answered(run_cli, base, data, tmp_path):
    good, out = data.read_text(), tmp_path / "out.jsonl"
    for last, message in (
        ("{broken", "JSON"),
        ('{"prompt": "%s"}' % ("the " * 300), "tokens"),
        ('{"prompt": "a", "reply": "b"}', "reply"),
    ):
        data.write_text(good + last)
        status, _, error = run_cli("batch", base, data, out)
        assert status == 1 and "line 9" in error and message in error
        assert list(tmp_path.iterdir()) == [data]
    assert "is the input" in run_cli("batch", base, data, data, "--overwrite")[2]
    for name in ("out.csv", "out.jsonl.gz"):
        assert f"call it {out}." in run_cli("batch", base, data, tmp_path / name)[2]
    assert "must be a file" in run_cli("batch", base, data, "-")[2]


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
    assert written == [record | {"reply": written[0]["reply"]} for record in given]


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
