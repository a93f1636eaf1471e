"""The built-in plugins use nothing that an outside plugin could not learn from docs/plugins.md."""

import ast
import re
from dataclasses import fields

import pytest

from lmkin.architecture import Architecture, Block, ModuleNames
from tests.support import ROOT

REFERENCE = (ROOT / "docs" / "plugins.md").read_text("utf-8")
CODE = " ".join(re.findall(r"```.*?```|`[^`]+`", REFERENCE, re.DOTALL))
WORDS = {*re.findall(r"\w+", CODE), *re.findall(r"[\w.]+", CODE)}


@pytest.mark.parametrize("plugin", sorted(path.name for path in (ROOT / "plugins").glob("*") if any(path.glob("*.py"))))
def test_what_a_plugin_imports_is_in_the_reference(plugin):
    used = set()
    for file in (ROOT / "plugins" / plugin).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "lmkin":
                used |= {node.module, *(alias.name for alias in node.names)}
            elif isinstance(node, ast.Import):
                used |= {alias.name for alias in node.names if alias.name.startswith("lmkin.")}
    assert used
    assert not used - WORDS


@pytest.mark.parametrize("record", [Architecture, Block, ModuleNames])
def test_every_field_is_in_the_reference(record):
    assert not {field.name for field in fields(record)} - WORDS
