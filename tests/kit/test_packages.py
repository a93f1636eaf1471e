"""A generated plugin and the example plugin, installed by pip as a stranger's package would be."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

WREN = ROOT / "examples" / "lmkin-wren"
JOURNEY = """
import json, runpy, sys, torch, lmkin
from pathlib import Path
from lmkin import lowbit
from lmkin.cli.app import app
from lmkin.testing import write_tiny_checkpoint
from transformers import AutoModelForCausalLM

def command(*arguments):
    app(list(arguments), standalone_mode=False)

tests = runpy.run_path(sys.argv[1])
write_tiny_checkpoint(Path("base"), tests["CONFIG"], tests["SPECIAL_TOKENS"])
Path("data.jsonl").write_text(json.dumps({"prompt": "Sing", "completion": "tweet"}))
command("list")
command("tune", "base", "data.jsonl", "adapter", "--max-steps", "60", "--learning-rate", "2e-2")
command("merge", "base", "adapter", "merged", "--verify")
command("quantize", "merged", "small", "--low-bit", "sym_int8")
command("chat", "small", "--prompt", "Sing", "--temperature", "0", "--max-new-tokens", "12")
command("export", "merged", "stock", "--to", "transformers")
ids = torch.arange(20)[None]
ours, stock = lmkin.get_model_tokenizer("merged")[0], AutoModelForCausalLM.from_pretrained("stock")
torch.testing.assert_close(stock(ids).logits, ours(ids).logits, atol=1e-4, rtol=0)
print(lowbit.runtime_info(lowbit.AutoModelForCausalLM.load_low_bit("small")))
"""


def python(*arguments, cwd, site):
    environment = {**os.environ, "PYTHONPATH": str(site)}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout


def install(package, site):
    options = ("--no-deps", "--no-build-isolation", "--no-index", "--target", site)
    python("-m", "pip", "install", *options, package, cwd=package, site=site)


def test_new_plugin_writes_a_package_whose_tests_pass(run_cli, tmp_path):
    package, site = tmp_path / "My_Family", tmp_path / "site"
    assert run_cli("new-plugin", package)[0] == 0
    assert "9 passed" in python("-m", "pytest", "-q", cwd=package, site=site)
    install(package, site)
    assert "my-family" in python("-m", "lmkin", "list", cwd=tmp_path, site=site)
    assert "already exists" in run_cli("new-plugin", package)[2]


@pytest.mark.parametrize("name", ["7up", "a b", "qwen", "mistral", "."])
def test_names_that_cannot_be_used(run_cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert run_cli("new-plugin", name)[0] == 1 and not any(tmp_path.iterdir())


def test_the_example_is_listed_tuned_merged_quantised_and_exported(tmp_path):
    package, site = shutil.copytree(WREN, tmp_path / "package"), tmp_path / "site"
    install(package, site)
    assert "9 passed" in python("-m", "pytest", "-q", package / "tests", cwd=tmp_path, site=site)
    output = python("-c", JOURNEY, package / "tests" / "test_wren.py", cwd=tmp_path, site=site)
    assert re.search(r"^wren +wren ", output, re.MULTILINE) and "\ntweet\n" in output
    assert "fast path" in output.splitlines()[-1]


def test_the_tutorial_shows_the_examples_files():
    tutorial = (ROOT / "docs" / "plugin-tutorial.md").read_text()
    shown = dict(re.findall(r"<!-- file: (\S+) -->\n```\w+\n(.*?)```", tutorial, re.DOTALL))
    files = [WREN / "pyproject.toml", *WREN.glob("lmkin_wren/*.py"), *WREN.glob("tests/*.py")]
    assert shown == {str(path.relative_to(ROOT)): path.read_text() for path in files}, "run scripts/update_docs.py"
