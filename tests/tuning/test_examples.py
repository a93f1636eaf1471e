import codecs
import csv
import io
import json
import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkin.data.examples import Example, Message, read_examples
from lmkin.errors import StorageError, UsageError

PAIRS = [("维洛里亚的首都是哪里？", '是 "Brindlemark", 一座小城;\n很美。'), ("Two plus two?", "Four.")]


def exchange(*texts):
    return Example(tuple(Message(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)))


EXPECTED = [exchange(*pair) for pair in PAIRS]
SHAPES = {
    "messages": lambda q, a: {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "query": lambda q, a: {"query": q, "response": a, "history": []},
    "other-case": lambda q, a: {"Messages": [{"ROLE": "User", "Content": q}, {"Role": "Assistant", "Content": a}]},
}


def as_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def as_csv(records, delimiter=",", cell=lambda value: json.dumps(value, ensure_ascii=False)):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(records[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows({k: v if isinstance(v, str) else cell(v) for k, v in record.items()} for record in records)
    return out.getvalue()


FORMATS = {
    "lines": as_lines,
    "array": lambda records: json.dumps(records, ensure_ascii=False, indent=2),
    "minified": lambda records: json.dumps(records),
    "indented-objects": lambda records: "\n".join(json.dumps(record, indent=1) for record in records),
    "csv": as_csv,
    "semicolons": lambda records: as_csv(records, ";"),
    "tabs": lambda records: as_csv(records, "\t"),
    "pandas": lambda records: as_csv(records, cell=repr),
}
SAVINGS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "empty-lines": lambda text: f"\n \n{text}\n\n".encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        content = as_lines(content) if isinstance(content, list) else content
        (tmp_path / "data").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_examples(tmp_path / "data", **options)

    return read


@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_format_and_saving_gives_the_same_examples(read, shape, layout):
    text = FORMATS[layout]([SHAPES[shape](*pair) for pair in PAIRS])
    assert {name: read(save(text)) for name, save in SAVINGS.items()} == dict.fromkeys(SAVINGS, EXPECTED)


texts = st.text(
    st.characters(categories=("Ll", "Lo", "Nd", "P", "Zs", "Zl"), max_codepoint=0x2100) | st.sampled_from('\n\t",;|')
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*[texts.filter(str.strip)] * 2), min_size=1, max_size=4), st.sampled_from(list(FORMATS)))
def test_any_text_comes_back_unchanged(tmp_path_factory, pairs, layout):
    path = tmp_path_factory.getbasetemp() / "any-text"
    path.write_bytes(FORMATS[layout]([SHAPES["completion"](*pair) for pair in pairs]).encode())
    assert read_examples(path) == [exchange(*pair) for pair in pairs]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.sampled_from(list(FORMATS)), st.sampled_from(list(SHAPES)), st.integers(0, 400), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path_factory, layout, shape, position, junk):
    data = FORMATS[layout]([SHAPES[shape](*pair) for pair in PAIRS]).encode()
    path = tmp_path_factory.getbasetemp() / "damaged"
    position %= len(data)
    path.write_bytes(data[:position] + junk + data[position + 2 :])
    try:
        assert read_examples(path)
    except UsageError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"instruction": "Add.", "input": "1 2", "output": 3, "text": "a rendering"}, exchange("Add.\n\n1 2", "3")),
        ({"instruction": "Add.", "context": "1 2", "response": "3"}, exchange("Add.\n\n1 2", "3")),
        ({"input": "a", "output": "b"}, exchange("a", "b")),
        ({"query": "c", "response": "d", "history": [["a", "b"]]}, exchange(*"abcd")),
        ({"query": "c", "response": "d", "history": [{"query": "a", "response": "b"}]}, exchange(*"abcd")),
        ({"query": "c", "response": "d", "history": SHAPES["messages"]("a", "b")["messages"]}, exchange(*"abcd")),
        ({"prompt": "a", **SHAPES["messages"]("a", "b")}, exchange("a", "b")),
        (SHAPES["messages"]([{"type": "text", "text": "a"}], "b"), exchange("a", "b")),
        (
            {"prompt": [{"role": "user", "content": "a"}], "completion": [{"role": "assistant", "content": "b"}]},
            exchange("a", "b"),
        ),
        (
            {"system": "s", **SHAPES["sharegpt"]("a", "b")},
            Example((Message("system", "s"), *exchange("a", "b").messages)),
        ),
        ({"text": " plain\u2028text "}, Example(text=" plain\u2028text ")),
        ({"text": "cafe\u0301 \uf900"}, Example(text="caf\u00e9 \uf900")),
    ],
)
def test_shapes(read, record, expected):
    assert read([record]) == [expected]


def test_numbers_keep_their_spelling(read):
    assert read('{"prompt": 1e3, "completion": 1.50}') == [exchange("1e3", "1.50")]


def test_weight_0_makes_a_reply_context_and_a_last_question_is_left_out(read):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate("abcde")]
    turns[1]["weight"] = 0
    (example,) = read([{"messages": turns}])
    assert [(m.content, m.trained) for m in example.messages] == [("a", True), ("b", False), ("c", True), ("d", True)]


@pytest.mark.parametrize(
    "text",
    [
        "Prompt ;COMPLETION ;\na,b;c;\n;;\n",
        'sep=,\nMy report\n\nid, prompt, completion\n1, "a,b", c\n',
        'prompt,completion\n\nprompt,completion\n"a,b",c',
        '```jsonl\n// exported\n\ufeff{"prompt": "a,b", "completion": "c"},\n```\n',
        '[\n{"prompt": "a,b", "completion": "c"},\n]',
    ],
)
def test_what_surrounds_the_records_is_skipped(read, text):
    assert read(text) == [exchange("a,b", "c")]


def test_a_single_column_keeps_its_commas_and_a_long_cell_is_fine(read):
    long = "word " * 100_000
    assert read(f'text\none, two; three\n"four, five"\n{long}') == [
        Example(text=text) for text in ("one, two; three", "four, five", long)
    ]


GOOD = '{"prompt": "a", "completion": "b"}'


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"prompt": "a", "completion": "b"', "not valid JSON"),
        ('{"prompt": "a"}', "'prompt' has no 'completion'"),
        ('{"prompt": "a", "completion": null}', "'completion' is empty"),
        ('{"prompt": "a", "completion": {"b": 1}}', "must be text, not an object"),
        ('{"prompt": "a", "Prompt": "c", "completion": "b"}', "'prompt' is given twice"),
        ('{"prompt": "a", "completion": "b", "query": "c", "response": "d"}', "two different conversations"),
        ('{"prompt": "a", "completion": "\\ud83d"}', "half of a character"),
        ('{"query": "a", "response": "b", "history": ["c"]}', "pairs"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no assistant message"),
        ('{"messages": [{"role": "narrator", "content": "a"}]}', "unknown role 'narrator'"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "a tool call needs a 'name'"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "not text"),
        ('{"messages": [{"role": "assistant", "content": " "}]}', r"message 1 \(assistant\) is empty"),
        ('{"title": "a"}', "found 'title'"),
        ("[1]", "expected an object"),
        pytest.param('{"text": ' + "[" * 100_000, "nested", id="nested"),
    ],
)
def test_a_bad_record_is_reported_with_its_line(read, caplog, bad, cause):
    text = f"{GOOD}\n\n{bad}\n{GOOD}\n"
    with pytest.raises(UsageError, match=f"line 3: .*{cause}"):
        read(text)
    assert [example.line for example in read(text, skip_bad=True)] == [1, 4]
    assert "skipped 1 bad record" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f'{{"prompt": "a"\n{GOOD}\n', "line 1: not valid JSON"),
        (f'prompt": "a"}}\n{GOOD}\n', "line 1: not valid JSON"),
        (f'[\n{GOOD},\n\n{{\n"prompt": "a"\n}}]', "line 4: 'prompt' has no"),
        (f'[\n{GOOD},\n{{\n"prompt": oops}}]', "line 4: not valid JSON"),
        (f"[\n{GOOD},\n{GOOD}", "never closed"),
        ('prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: more cells than the 2 columns"),
        ('prompt,completion\na,b\n"c,d\ne,f\n', "line 3: not valid CSV"),
        ("colour,size\nred,1\n", "known column names.*colour,size"),
        ("prompt,completion\n", "no examples"),
        ("", "no examples"),
        (b"PAR1\x15\x04", "damaged, or was cut short"),
        ('{"text": "é"}\n'.encode() + b'{"text": "\xe9"}\n', "line 2: damaged"),
        ('{"text": "a"}\n{"text": "b"}'.encode("utf-16")[:-1], "line 2: damaged"),
    ],
)
def test_a_broken_file_names_its_cause(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("東京は日本の首都です。", "cp932"),
        ("東京は日本の首都です。", "euc_jp"),
        ("서울은 한국의 수도입니다", "cp949"),
        ("臺北是一座很大的城市。", "big5"),
        ("Это наша река", "cp1251"),
        ("наша река", "cp1251"),
        ("Miłość i żółw", "cp1250"),
        ("饕餮是一种怪兽", "gbk"),
        ("Café à l’été; ação", "cp1252"),
        ("Işığı söndür ve kapıyı kapat", "cp1254"),
        ("Ąžuolas žaliuoja šalia upės", "cp1257"),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(read, text, encoding):
    content = f"text\n{text}\n".encode(encoding)
    with pytest.raises(UsageError, match=r"line 2: .*--encoding"):
        read(content)
    assert read(content, encoding=encoding) == [Example(text=text)]


def test_utf_16_without_its_mark_is_refused_though_it_is_valid_utf_8(read):
    content = "text\nThe cat\n".encode("utf-16-le")
    with pytest.raises(UsageError, match=r"line 1: .*--encoding"):
        read(content)
    assert read(content, encoding="utf-16-le") == [Example(text="The cat")]


@pytest.mark.parametrize("saved_as", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_wins_over_the_named_encoding(read, saved_as):
    assert read("text\n你好\n".encode(saved_as), encoding="gbk") == [Example(text="你好")]


def test_a_damaged_line_is_found_far_into_a_file(read):
    with pytest.raises(UsageError, match="line 100002: damaged"):
        read(("text\n" + "Café à l’été\n" * 100_000).encode() + b"caf\xe9\n")


def test_fields_that_are_not_trained_on_are_named(read, caplog):
    with caplog.at_level(logging.INFO, "lmkin"):
        read([{"prompt": "a", "completion": "b", "passage": "c"}])
    assert "'passage'" in caplog.text


def test_a_missing_file(tmp_path):
    with pytest.raises(StorageError, match="cannot read the examples"):
        read_examples(tmp_path / "nothing.jsonl")
