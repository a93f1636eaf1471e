import json
import subprocess
import sys

import pytest

import lmkin
from tests.support import checkpoint


@pytest.mark.parametrize("arguments", [["list"], ["--help"], ["plugins"], ["info", "qwen-7b", "--hub", "modelscope"]])
def test_looking_around_imports_nothing_heavy(arguments, monkeypatch, tmp_path):
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path))
    command = [sys.executable, "-X", "importtime", "-m", "lmkin", *arguments]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "typer" in imported and imported.isdisjoint({"torch", "transformers", "peft", "numpy"})


def test_list_and_version(run_cli):
    names = [spec.name for spec in lmkin.list_models()]
    assert [line.split()[0] for line in run_cli("list")[1].splitlines()[1:]] == names
    listed = {row["name"]: row for row in json.loads(run_cli("list", "--json")[1])}
    assert list(listed) == names and listed["qwen-7b"]["sources"]["modelscope"]["revision"] == "v1.0.0"
    assert run_cli("--version")[:2] == (0, f"lmkin {lmkin.__version__}\n")


def test_info(run_cli):
    output = run_cli("info", "ChatGLM2_6B")[1]
    for fact in ("ChatGLM", "zai-org/chatglm2-6b", "ZhipuAI/chatglm2-6b (v1.0.6)", "query_key_value", "6.2 billion"):
        assert fact in output
    output = run_cli("info", checkpoint("baichuan2-13b"))[1]
    assert "baichuan2-13b-chat" in output and "GB of weights" in output


@pytest.mark.parametrize("command", ["info", "download", "chat"])
def test_a_mistake_is_one_message(run_cli, command):
    status, output, message = run_cli(command, "qwen-7", stdin=b"hi")
    assert (status, output) == (1, "") and message.count("\n") == 1 and "qwen-7b" in message
