"""The Modelfile: its template in Go itself, where Go is installed, and whose file may be replaced."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import lmkin
from lmkin.errors import UsageError
from lmkin.export.go_syntax import protected
from tests.support import checkpoint, edit_json, write_llama
from tests.text.support import READABLE, template
from tests.tuning import templates

INVISIBLE = "\u3000\u00a0\u200d\ufeff\U000e0001\t\r"
ODD_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}" + INVISIBLE[:-1] + '"""\\}}>{{ m.content }}</s>{% endfor %}'
    "{% if add_generation_prompt %}<assistant" + INVISIBLE[:-1] + '"""\\}}>{% endif %}'
)


def source(variant, tmp_path):
    if variant != "odd":
        return checkpoint(variant)
    edit_json(write_llama(tmp_path / "odd") / "tokenizer_config.json", chat_template=ODD_TEMPLATE)
    return tmp_path / "odd"


def export(tmp_path, variant="qwen-7b", **options):
    return lmkin.export_model(source(variant, tmp_path), tmp_path / "out" / "m.gguf", "gguf", **options)


@pytest.fixture(scope="module")
def in_go(tmp_path_factory):
    if not shutil.which("go"):
        pytest.skip("Go is not installed")
    program = tmp_path_factory.mktemp("go") / "render"
    subprocess.run(["go", "build", "-o", program, Path(__file__).with_name("render_template.go")], check=True)

    def render(template, conversations, tools=()):
        job = json.dumps({"Template": template, "Conversations": conversations, "Tools": tools})
        return json.loads(subprocess.run(program, input=job.encode(), stdout=subprocess.PIPE, check=True).stdout)

    return render


@pytest.mark.parametrize("variant", ["qwen-7b", "chatglm2-6b", "chatglm3-6b", "baichuan2-7b", "odd"])
def test_go_writes_what_the_chat_template_writes(in_go, tmp_path, variant):
    template = re.search(r'TEMPLATE """(.*)"""\n', export(tmp_path, variant)[1].read_text("utf-8"), re.S)[1]
    tokenizer = lmkin.get_model_tokenizer(source(variant, tmp_path), load_model=False)[1]
    roles = ["user", "assistant"] * 3
    turns = [{"role": role, "content": f"text {number}"} for number, role in enumerate(roles)]
    for system in ([], [{"role": "system", "content": "Be brief."}]):
        # Whole; with its first question dropped; and with a reply to continue.
        conversations = [system + turns[:5], system + turns[1:5], system + turns[:4]]
        prompts = in_go(template, conversations)
        if system and variant == "chatglm2-6b":
            assert all(prompt.count("问：Be brief.\n\ntext") == 1 for prompt in prompts)
            continue
        expected = [
            tokenizer.apply_chat_template(system + messages, tokenize=False, **{switch: True})
            for messages, switch in [
                (turns[:5], "add_generation_prompt"),
                (turns[2:5], "add_generation_prompt"),
                (turns[:4], "continue_final_message"),
            ]
        ]
        assert prompts == [text.replace("[gMASK]sop", "[gMASK]<sop>") for text in expected]


def with_template(tmp_path, template):
    edit_json(write_llama(tmp_path / "model") / "tokenizer_config.json", chat_template=template)
    lines = lmkin.export_model(tmp_path / "model", tmp_path / "m.gguf", "gguf")[1].read_text("utf-8")
    tokenizer = lmkin.get_model_tokenizer(tmp_path / "model", load_model=False)[1]
    return re.search(r'TEMPLATE """(.*)"""\n', lines, re.S)[1], lines, tokenizer


@pytest.mark.parametrize("name", ["json in tags", "bare json", "xml", "named"])
def test_go_writes_tools_calls_and_results_as_the_chat_template_does(in_go, tmp_path, name):
    hermes = template("<tool_call>{{ f | tojson }}</tool_call>", between="\n")
    named = [{"name": "default", "template": templates.PLAIN}, {"name": "tool_use", "template": hermes}]
    go, lines, tokenizer = with_template(tmp_path, named if name == "named" else READABLE[name])
    assert ("PARSER qwen3-coder" in lines) == (name == "xml")
    functions = [{"description": 'Is a < b, or "é"?', "name": name, "parameters": {"type": "object"}} for name in "fg"]
    tools = [{"function": function, "type": "function"} for function in functions]
    calls = [{"function": {"name": name, "arguments": {"a": 'x, "y": <z>\\', "n": 2}}} for name in "fg"]
    calls = calls[: 1 if name == "bare json" else 2]
    question, results = {"role": "user", "content": "Rain?"}, [{"role": "tool", "content": "Dry"}] * len(calls)
    loop = [question, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
    conversations = [[question], loop, [{"role": "system", "content": "Be brief."}, *loop, *loop[:1]]]
    conversations[2].insert(-1, {"role": "assistant", "content": "No."})
    options = {"tokenize": False, "add_generation_prompt": True}
    assert in_go(go, conversations, tools) == [
        tokenizer.apply_chat_template(c, tools, **options) for c in conversations
    ]
    assert in_go(go, [[question]]) == [tokenizer.apply_chat_template([question], **options)]


def test_calls_that_ollama_cannot_read_leave_it_without_tools(tmp_path):
    assert ".Tools" not in with_template(tmp_path, READABLE["typed xml"])[1]


def test_a_chat_is_refused_until_the_user_writes_a_template_that_has_no_simple_form(in_go, tmp_path, capfd):
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.role }}: {{ m.content }}</s>{% endfor %}"
    with pytest.raises(subprocess.CalledProcessError):
        in_go(with_template(tmp_path, numbered)[0], [[{"role": "user", "content": "Hi"}]])
    assert "Write the TEMPLATE" in capfd.readouterr().err


def test_today_is_the_day_of_the_chat(in_go, tmp_path):
    dated = "{{ strftime_now('%d %b %Y') }}; {{ strftime_now('%B %-d, %y') }}; 26 Jul 2024" + templates.PLAIN
    (prompt,) = in_go(with_template(tmp_path, dated)[0], [[{"role": "user", "content": "Hi"}]])
    assert prompt.startswith("05 Mar 2031; March 5, 31; 26 Jul 2024<|open|>user")


def test_nothing_is_written_that_ollamas_parser_drops(tmp_path):
    lines = export(tmp_path, "odd")[1].read_bytes().decode().split("\n")
    assert all(line.isprintable() for line in lines) and "\\U00003000" in lines[1] and lines[1].count('"""') == 2
    assert protected('a\u3000{{ "}}\u00a0" }}') == 'a{{ "\\U00003000" }}{{ "}}\\U000000a0" }}'


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_an_edited_modelfile_is_replaced_only_when_asked(tmp_path, line_end):
    gguf, modelfile = export(tmp_path)
    written = modelfile.read_bytes()
    modelfile.write_bytes(written.replace(b"\n", line_end))
    gguf.unlink()
    assert export(tmp_path)[1] == modelfile

    modelfile.write_bytes(edited := (written + b"SYSTEM mine\n").replace(b"\n", line_end))
    gguf.unlink()
    second = export(tmp_path)[1]
    assert (second.name, modelfile.read_bytes()) == ("m.gguf.Modelfile", edited)

    second.write_bytes(edited)
    gguf.unlink()
    with pytest.raises(UsageError, match=r"m\.gguf\.Modelfile exists"):
        export(tmp_path)
    assert not gguf.exists()
    assert export(tmp_path, overwrite=True)[1].read_bytes() == modelfile.read_bytes() == written


def test_a_refusal_does_not_speak_of_merging(tmp_path):
    edit_json(write_llama(tmp_path / "model") / "config.json", quantization_config={"quant_method": "hqq"})
    with pytest.raises(UsageError, match="hqq") as raised:
        lmkin.export_model(tmp_path / "model", tmp_path / "out", "transformers")
    assert "merg" not in str(raised.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("form", "markers", "name"),
    [
        ("own quotes", {"<|call|>": "<|tool_call>", "<|q|>": '<|"|>', "<|close|>": "<turn|>"}, "gemma4"),
        ("keys and values", {"call>": "tool_call>", "key>": "arg_key>", "value>": "arg_value>"}, "glm-4.7"),
        ("python", {"<|py|>": "<|tool_call_start|>", "<|close|>": "<|im_end|>"}, "lfm2"),
    ],
)
def test_a_form_that_ollama_has_code_for_is_named(tmp_path, form, markers, name):
    text = re.sub("|".join(map(re.escape, markers)), lambda found: markers[found[0]], READABLE[form])
    lines = with_template(tmp_path, text)[1].splitlines()
    # Go can write GLM's form itself.
    assert f"PARSER {name}" in lines and (f"RENDERER {name}" in lines) == (name != "glm-4.7")
