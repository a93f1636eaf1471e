"""A command's flags, made from the keywords of the function or the settings class that it calls."""

import functools
import inspect
from collections.abc import Callable, Collection
from inspect import Parameter
from typing import Annotated, Any, get_args, get_origin

import typer

from lmkin.cli.console import HubOption, ModelDirOption, RevisionOption, TrustOption
from lmkin.flags import Flag

Command = Callable[..., None]

_SHARED = {"hub": HubOption, "revision": RevisionOption, "model_dir": ModelDirOption, "trust_remote_code": TrustOption}


def flags_of(*jobs: Callable[..., Any], without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command a flag for each keyword of `jobs` that has a `Flag`, or that chooses the model's source.

    The command's `**options` get those that the user typed. `jobs` must import quickly, since every command does so.
    """
    keywords = (one for job in jobs for one in inspect.signature(job).parameters.values() if one.name not in without)
    flags = {one.name: one.replace(annotation=option) for one in keywords if (option := _option(one))}

    def add_flags(command: Command) -> Command:
        @functools.wraps(command)
        def run(context: typer.Context, **given: Any) -> None:
            unset = {name for name in flags if getattr(context.get_parameter_source(name), "name", "") == "DEFAULT"}
            command(**{name: value for name, value in given.items() if name not in unset})

        own = [one for one in inspect.signature(command).parameters.values() if one.kind != one.VAR_KEYWORD]
        context = Parameter("context", Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context)
        signature = inspect.Signature([context, *own, *flags.values()])
        run.__signature__ = signature  # type: ignore[attr-defined]
        run.__annotations__ = {name: one.annotation for name, one in signature.parameters.items()}
        return run

    return add_flags


def _option(keyword: Parameter) -> Any:
    if get_origin(keyword.annotation) is not Annotated:
        return _SHARED.get(keyword.name)
    accepted, flag = get_args(keyword.annotation)
    # A switch that is off by default needs no --no- form.
    names = [f"--{keyword.name.replace('_', '-')}"] if keyword.default is False or flag.also else []
    names += [flag.also] if flag.also else []
    option = typer.Option(
        *names, help=flag.help, metavar=flag.metavar, show_default=flag.unset or True, rich_help_panel=flag.panel
    )
    return Annotated[_typed_as(accepted, keyword.default, flag), option]


def _typed_as(accepted: Any, default: Any, flag: Flag) -> Any:
    """Python may also pass a path, a mapping or a dtype where a user types text."""
    if flag.repeats:
        return list[str] | None
    if default is not None:
        return type(default)
    return next((kind for kind in (str, bool, int, float) if kind in get_args(accepted)), str) | None
