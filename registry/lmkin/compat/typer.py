"""typer 0.29 shows a switch as if it took a value, `--verify <bool>`."""

from typing import Any

from typer.core import TyperGroup


class Commands(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _without_values(self, ctx)
        super().format_help(ctx, formatter)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        command = super().get_command(ctx, cmd_name)
        if command is not None:
            _without_values(command, ctx)
        return command


def _without_values(command: Any, ctx: Any) -> None:
    for option in command.get_params(ctx):
        if getattr(option, "is_flag", False):
            option.metavar = ""
