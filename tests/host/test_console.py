"""What every command has in common: its help, and paths and text in any encoding."""

import io
import os
import shutil
import sys
from types import SimpleNamespace

import pytest

from lmkin.cli.app import _print_any_text, main
from lmkin.engine import native
from tests.support import checkpoint, write_llama


@pytest.mark.parametrize("command", [[], ["merge"], ["tune"], ["chat"]])
def test_help_shows_no_value_for_a_switch(run_cli, command):
    status, text, _ = run_cli(*command, "--help")
    assert status == 0 and "--help" in text and "bool" not in text


def test_redirected_output_is_utf8_whatever_the_code_page(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    _print_any_text()
    print("你好", end="")
    assert sys.stdout.buffer.getvalue() == "你好".encode()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take no such names")
@pytest.mark.parametrize("family", ["qwen-7b", "llama"])
@pytest.mark.usefixtures("run_cli")
def test_paths_that_are_not_utf8(tmp_path, monkeypatch, family):
    (root := tmp_path / os.fsdecode("模型".encode("gbk"))).mkdir()
    model = root / "model"
    shutil.copytree(write_llama(tmp_path / "llama") if family == "llama" else checkpoint(family), model)
    (root / "data.jsonl").write_text('{"text": "Hello there"}')
    reply = "--prompt", "Hi", "--max-new-tokens", 1
    commands = [
        ("info", model),
        ("chat", model, *reply),
        ("quantize", model, root / "low"),
        ("chat", root / "low", *reply),
        ("export", model, root / "stock", "--to", "transformers"),
        ("export", model, root / "m.gguf", "--to", "gguf"),
        ("tune", model, root / "data.jsonl", root / "adapter", "--max-steps", 1),
        ("chat", model, "--adapter", root / "adapter", *reply),
        ("merge", model, root / "adapter", root / "merged"),
    ]

    for command in commands:
        monkeypatch.setattr(sys, "argv", ["lmkin", *map(str, command)])
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True))
        monkeypatch.setattr(sys, "stderr", errors := io.StringIO())
        with pytest.raises(SystemExit) as leaving:
            main()
        assert not leaving.value.code, ascii(errors.getvalue())
    assert os.fsencode(root / "merged") in sys.stdout.buffer.getvalue()


@pytest.mark.parametrize(("platform", "advice"), [("win32", "WSL"), ("linux", "GCC")])
def test_the_advice_on_missing_kernels_can_be_followed(monkeypatch, caplog, platform, advice):
    monkeypatch.setattr(native, "kernels", None)
    monkeypatch.setattr(native, "sys", SimpleNamespace(platform=platform))
    native.instruction_sets.__wrapped__()
    assert [word for word in ("WSL", "GCC") if word in caplog.text] == [advice]
