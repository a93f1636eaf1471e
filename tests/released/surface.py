"""The public surface as data: what the docs name, with its arguments, and the commands with their flags."""

import dataclasses
import inspect
from functools import cache
from importlib import import_module
from operator import attrgetter
from types import GenericAlias

import typer

import lmkin
from lmkin.cli.app import app
from tests.support import ROOT


@cache
def loaded(folder):
    return dict(zip(("model", "tokenizer"), lmkin.get_model_tokenizer(ROOT / "tests/data" / folder), strict=False))


def find(path):
    """`MODULE:NAME`, or `model of FOLDER:NAME` and `tokenizer of FOLDER:NAME`, whose classes the docs do not name."""
    owner, _, name = path.partition(":")
    part, _, folder = owner.partition(" of ")
    return attrgetter(name)(loaded(folder)[part] if folder else import_module(owner))


def describe(path):
    """A callable's arguments in order, each as `name`, `name=default`, or after `*` as keyword-only."""
    found = find(path)
    if isinstance(found, GenericAlias):
        return None
    if not callable(found) or (isinstance(found, type) and issubclass(found, Exception)):
        return None
    if (
        isinstance(found, type)
        and not dataclasses.is_dataclass(found)
        and found.__module__.startswith("lmkin.modeling")
    ):
        return None
    arguments = []
    for argument in inspect.signature(found).parameters.values():
        mark = {argument.KEYWORD_ONLY: "*", argument.VAR_KEYWORD: "**", argument.VAR_POSITIONAL: "..."}.get(
            argument.kind, ""
        )
        default = argument.default
        shown = repr(default) if isinstance(default, str | int | float | tuple | None) else "..."
        name = "" if mark in ("**", "...") else argument.name
        arguments.append(mark + name + ("" if default is argument.empty else f"={shown}"))
    return arguments


def commands():
    """For each command, its positional arguments in order, and each flag with its default."""
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
        found[name] = {
            "arguments": [parameter.name for parameter in command.params if parameter not in options],
            "flags": {flag: repr(option.default) for option in options for flag in option.opts + option.secondary_opts},
        }
    return found
