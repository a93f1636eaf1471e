"""The host's code names no family. Llama is left aside, as the network whose keys and names are the defaults."""

import ast
import re

from lmkin.host import dispatch
from tests.support import ROOT

# Names of files, and of things in transformers, which concern any model.
NOT_ABOUT_A_FAMILY = {"qwen.tiktoken", "fix_mistral_regex", "transformers.models.gemma2.modeling_gemma2"}


def names_and_strings(file):
    nodes = list(ast.walk(ast.parse(file.read_text("utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return {
        value for node in nodes if node not in docstrings for _, value in ast.iter_fields(node) if type(value) is str
    }


def test_no_name_or_string_in_the_host_is_a_familys():
    types = {entry.spec.config_type for entry in dispatch.entries() if entry.plugin.is_built_in} - {None, "llama"}
    family = re.compile(rf"(?<![a-z])({'|'.join({re.split('[0-9]', kind)[0] for kind in types})})(?![a-z])")
    texts = set().union(*map(names_and_strings, (ROOT / "registry").rglob("*.py")))
    found = {text for text in texts if family.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())}
    assert found == NOT_ABOUT_A_FAMILY
