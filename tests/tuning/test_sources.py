"""Other formats than JSON and CSV, other names for the columns, and shapes that are not for tuning."""

import gzip
import json
from pathlib import Path

import datasets
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook
from pyarrow import feather, parquet

import lmkin
from lmkin.checkpoints import textfile
from lmkin.data.examples import Example, Message, iter_examples, read_examples
from lmkin.data.prompts import read_prompts
from lmkin.data.sources import data_path
from lmkin.errors import LmkinError, UsageError
from tests.tuning.test_examples import EXPECTED, PAIRS, SHAPES, as_csv, as_lines, exchange, read  # noqa: F401


def write_workbook(path, records, **more_sheets):
    workbook = Workbook()
    cells = [[v if isinstance(v, str) else json.dumps(v) for v in record.values()] for record in records]
    for row in (["My examples"], [], [None, *records[0]], *([None, *row] for row in cells), [" "]):
        workbook.active.append(row)
    for title, rows in more_sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)


def write_folder(path, records):
    path.mkdir()
    parquet.write_table(pyarrow.Table.from_pylist(records), path / "train.parquet")
    parquet.write_table(pyarrow.Table.from_pylist(records[:1]), path / "test.parquet")


WRITERS = {
    "parquet": lambda path, records: parquet.write_table(pyarrow.Table.from_pylist(records), path),
    "arrow": lambda path, records: feather.write_feather(pyarrow.Table.from_pylist(records), path),
    "excel": write_workbook,
    "gzip": lambda path, records: path.write_bytes(gzip.compress(as_lines(records).encode())),
    "saved data set": lambda path, records: datasets.Dataset.from_list(records).save_to_disk(path),
}


@pytest.mark.parametrize("layout", WRITERS)
@pytest.mark.parametrize("shape", ["messages", "alpaca", "query", "other-case"])
def test_every_format_gives_the_same_examples(tmp_path, layout, shape):
    WRITERS[layout](tmp_path / "data", [SHAPES[shape](*pair) for pair in PAIRS])
    assert read_examples(tmp_path / "data") == EXPECTED


@settings(max_examples=60)
@given(st.sampled_from(["parquet", "arrow", "excel", "gzip"]), st.floats(0, 1), st.binary(max_size=2))
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, layout, place, junk):
    path = tmp_path_factory.getbasetemp() / "damaged-table"
    WRITERS[layout](path, [SHAPES["messages"](*pair) for pair in PAIRS])
    data = path.read_bytes()
    position = int(place * len(data))
    path.write_bytes(data[:position] + junk + data[position + 2 :])
    try:
        assert read_examples(path)
    except LmkinError as error:
        assert str(path) in str(error)


def test_parquet_gives_a_call_only_its_own_arguments(tmp_path):
    def record(**arguments):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        return {"messages": [{"role": "user", "content": "a"}, call]}

    WRITERS["parquet"](tmp_path / "data", [record(City="Lima"), record(days=2)])
    calls = [example.messages[1].extras["tool_calls"][0] for example in read_examples(tmp_path / "data")]
    assert [call["function"]["arguments"] for call in calls] == [{"City": "Lima"}, {"days": 2}]


def test_a_workbooks_sheets_and_numbers(tmp_path, caplog):
    from openpyxl import load_workbook

    more = [["Question", "Answer"], [7, 0.5], ["a_x000D_\nb", 0.1 + 0.2], ["lost", None]]
    write_workbook(tmp_path / "data.xlsx", [{"prompt": "a", "completion": "b"}], More=more, Notes=[["Read me"]])
    workbook = load_workbook(tmp_path / "data.xlsx")
    workbook["More"]["B2"].number_format = "0.0%"
    workbook.save(tmp_path / "data.xlsx")
    found = read_examples(tmp_path / "data.xlsx", skip_bad=True)
    assert found == [exchange("a", "b"), exchange("7", "50.0%"), exchange("a\nb", "0.3")]
    assert "sheet 'More', row 4: 'answer' is empty" in caplog.text and "sheet 'Notes', row" not in caplog.text
    write_workbook(tmp_path / "data.xlsx", [{"prompt": "a", "completion": "b"}], Old=[["Q", "A"], ["c", "d"]])
    with pytest.raises(UsageError, match="sheet 'Old', row 1: its table has no known column names"):
        read_examples(tmp_path / "data.xlsx")


def test_a_data_set_and_its_splits(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    write_folder(tmp_path / "set", [SHAPES["messages"](*pair) for pair in PAIRS])
    assert read_examples(tmp_path / "set") == EXPECTED
    assert read_examples(tmp_path / "set:test") == read_examples(tmp_path / "set", splits=["validation", "test"])
    with pytest.raises(UsageError, match="has the splits train, test"):
        read_examples(tmp_path / "set:dev")

    asked, load = [], datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: asked.append(name) or load(str(tmp_path / "set")))
    assert read_examples(Path("someone/chats/english:test")) == EXPECTED[:1]
    with pytest.raises(LmkinError, match="cannot read the examples"):
        read_examples(Path("data/misspelt.jsonl"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clients").mkdir()
    mistyped = (
        "clients/acme",
        "cilents/acme",
        "data/acme",
        "acme/train",
        "acme/q3.jsnol",
        "./acme/q3",
        Path("acme/q3"),
    )
    for source in mistyped:
        with pytest.raises(LmkinError, match="cannot read the examples"):
            read_examples(data_path(source))
    assert read_examples(data_path("hf://clients/acme")) == EXPECTED
    assert asked == [("someone/chats", "english"), ("clients/acme",)]


@pytest.mark.parametrize("row", ["2,", "2", "2,  "])
def test_an_empty_cell_is_named(tmp_path, row):
    (path := tmp_path / "questions.csv").write_text(f"id,question\n1,Name a bird.\n{row}\n3,Name a tree.")
    with pytest.raises(UsageError, match="line 3: 'question' is empty\nMend"):
        read_prompts(path)
    path.write_text(f"user,assistant\nHi,Hello\n{row}")
    with pytest.raises(UsageError, match="line 3: 'assistant' is empty"):
        read_examples(path)


@pytest.mark.parametrize("layout", [as_lines, as_csv])
@pytest.mark.parametrize(
    "columns", ["Frage=prompt, text=completion,prompt=", {"prompt": "FRAGE", "text": "completion"}]
)
def test_columns_under_other_names(read, layout, columns):  # noqa: F811
    text = layout([{"Frage": q, "text": a, "completion": "stale"} for q, a in PAIRS])
    assert read(text, columns=columns) == EXPECTED


@pytest.mark.parametrize(
    ("columns", "message"), [("ask", "THEIRS=OURS"), ("a=b", "Our names"), ("sytsem=system", "only")]
)
def test_columns_that_cannot_be(read, columns, message):  # noqa: F811
    with pytest.raises(UsageError, match=message):
        read([{"prompt": "a", "completion": "b"}], columns=columns)


@pytest.mark.parametrize(
    "record",
    [
        {"conversation": [{"system": "s", "input": "a", "output": "b"}, {"system": "s", "input": "c", "output": "d"}]},
        {"system": "s", "conversation": [{"human": "a", "assistant": "b"}, {"human": "c", "assistant": "d"}]},
        {"system": "s", "conversations": [["a", "b"], ["c", "d"]]},
        {"system": "s", "dialog": [{"Question": "a", "Answer": "b"}, {"user": "c", "bot": "d"}]},
        {"system": "s", "src": ["a", "c"], "tgt": ["b", "d"]},
    ],
)
def test_lists_of_pairs(read, record):  # noqa: F811
    assert read([record]) == [Example((Message("system", "s"), *exchange(*"abcd").messages))]


@pytest.mark.parametrize("layout", [as_lines, as_csv])
@pytest.mark.parametrize(("bad", "good"), [(False, True), (0, 1)])
def test_a_rejected_row_is_never_trained(read, layout, bad, good):  # noqa: F811
    text = layout([{"prompt": "a", "completion": reply, "label": label} for reply, label in (("no", bad), ("b", good))])
    with pytest.raises(UsageError, match=r"preference data.*examples/dpo\.py"):
        read(text)
    assert read(text, skip_bad=True) == [exchange("a", "b")]
    assert len(read(text, columns="label=")) == 2


def test_pairs_of_preferences_are_refused_and_classes_are_not(read):  # noqa: F811
    for record in (
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"query": "a", "response": "b", "rejected_response": "c"},
    ):
        with pytest.raises(UsageError, match="preference data"):
            read([record])
    assert len(read([{"prompt": "a", "completion": "b", "label": label} for label in range(3)])) == 3


@pytest.mark.parametrize("layout", [as_lines, as_csv])
def test_examples_come_as_the_file_is_read(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(textfile, "_CHUNK_BYTES", 200)
    pairs = [(f"{number}\n问" * (number % 90 + 1), "b") for number in range(200)]
    (tmp_path / "data").write_bytes(layout([SHAPES["completion"](*pair) for pair in pairs]).encode() + b"\xff")
    found = []
    with pytest.raises(UsageError, match="damaged"):
        found.extend(iter_examples(tmp_path / "data"))
    assert len(found) > 190 and found == [exchange(*pair) for pair in pairs[: len(found)]]


def test_prompts_keep_their_records(tmp_path):
    records = [
        {"ID": 1, "Prompt": "a", "score": 1.5},
        {**SHAPES["sharegpt"]("a", "b"), "tags": {"Kept": None}},
        {"text": "a"},
    ]
    (tmp_path / "data").write_text(as_lines(records))
    prompts = read_prompts(tmp_path / "data")
    assert [prompt.record for prompt in prompts] == records
    assert [prompt.messages for prompt in prompts] == [[{"role": "user", "content": "a"}]] * 3


def test_prose_is_refused_with_the_form_that_it_needs(llama, tmp_path):
    (tmp_path / "book.txt").write_text("Once upon a time there was a fox.\n")
    with pytest.raises(UsageError, match=r'For plain text.*"text"'):
        lmkin.tune(llama, tmp_path / "book.txt", tmp_path / "out")
