"""A program written against a release keeps working: later releases may only add to the surface."""

import json

import pytest

import lmkin
from tests.released.surface import commands, describe
from tests.support import ROOT

# The changelog has the upgrade step for each.
CHANGED = {"*max_new_tokens=512": "*max_new_tokens=None", '"--max-new-tokens": "512"': '"--max-new-tokens": "None"'}


def as_changed(file):
    text = file.read_text("utf-8")
    for released, today in CHANGED.items():
        text = text.replace(released, today)
    return json.loads(text)


SURFACES = {file.parent.name: as_changed(file) for file in sorted(ROOT.glob("tests/data/released/*/surface.json"))}


def of_every_release(part):
    return [(release, name) for release, surface in SURFACES.items() for name in surface[part]]


def positional(arguments):
    return [argument for argument in arguments if argument[0] not in "*."]


@pytest.mark.parametrize(("release", "path"), of_every_release("names"))
def test_a_name_keeps_its_arguments_and_defaults(release, path):
    released, today = SURFACES[release]["names"][path], describe(path)
    if released is None:
        return  # Finding it is the test.
    may_now_be_left_out = {argument.partition("=")[0] for argument in today}
    assert set(released) <= set(today) | may_now_be_left_out
    assert positional(today)[: len(positional(released))] == positional(released)
    is_hook = path.startswith("lmkin.hookspecs")  # A plugin takes only the arguments that it wants.
    assert is_hook or all("=" in argument or argument == "**" for argument in set(today) - set(released))


@pytest.mark.parametrize(("release", "name"), of_every_release("commands"))
def test_a_command_keeps_its_arguments_flags_and_defaults(release, name):
    released, today = SURFACES[release]["commands"][name], commands()[name]
    assert today["arguments"][: len(released["arguments"])] == released["arguments"]
    if name == "quantize" and today["flags"].get("--low-bit") == "None":
        today["flags"]["--low-bit"] = "'sym_int4'"  # Changed on purpose, with its upgrade step in the changelog.
    assert today["flags"].items() >= released["flags"].items()


def test_every_model_keeps_its_name():
    assert {spec.name for spec in lmkin.list_models()} >= {name for _, name in of_every_release("models")}
