"""Writing a new plugin's package."""

import re
from importlib.resources import files
from pathlib import Path
from string import Template

from lmkin.checkpoints.atomic import atomic_folder
from lmkin.errors import UsageError
from lmkin.host import dispatch
from lmkin.host.registry import registry

_FILES = {
    "pyproject.toml": "pyproject.toml.template",
    "README.md": "README.md.template",
    "$package/__init__.py": "hooks.py.template",
    "$package/model.py": "model.py.template",
    "tests/test_$identifier.py": "tests.py.template",
}


def write_plugin(folder: Path) -> Path:
    """Write a package into the new `folder`, for a family that is called as the folder is."""
    name = re.sub(r"^lmkin-", "", folder.name.lower().replace("_", "-"))
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name) or len(name) > 40:
        raise UsageError(
            f"{folder.name!r} cannot name a plugin. Use up to 40 letters, digits and dashes, from a letter."
        )
    identifier = name.replace("-", "_")
    if name in registry().plugins or dispatch.find_name(name):
        raise UsageError(f"A plugin or model called {name!r} is already installed. Choose another name.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UsageError(f"{folder} already exists. Choose another name, or move it away.")
    from transformers import CONFIG_MAPPING

    if identifier in CONFIG_MAPPING:
        raise UsageError(
            f"transformers already has the model type {identifier!r}, so lmkin loads it as it is. Choose another name."
        )
    words = {
        "name": name,
        "identifier": identifier,
        "package": f"lmkin_{identifier}",
        "Name": name.title().replace("-", ""),
    }
    with atomic_folder(folder) as staged:
        for path, template in _FILES.items():
            file = staged / Template(path).substitute(words)
            file.parent.mkdir(exist_ok=True)
            text = (files(__package__) / "templates" / template).read_text("utf-8")
            file.write_text(Template(text).substitute(words), encoding="utf-8")
    return folder
