"""The `lmkin` command: argument parsing and printing. Commands import what is heavy only when they run."""

from lmkin.cli.app import main

__all__ = ["main"]
