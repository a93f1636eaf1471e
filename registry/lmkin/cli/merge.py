"""`lmkin merge`."""

import atexit
import gc
import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from lmkin.cli.flags import flags_of
from lmkin.errors import UsageError
from lmkin.merging import merge_adapter

_SCRIPTS = "Flags of PaddleNLP's merge script"
_TRUTH = {"true": True, "t": True, "yes": True, "y": True, "1": True}
_TRUTH |= {"false": False, "f": False, "no": False, "n": False, "0": False}

logger = logging.getLogger(__name__)


@flags_of(merge_adapter)
def merge(
    base: Annotated[str | None, typer.Argument(metavar="BASE", help="A name, a hub id or a folder.")] = None,
    adapter: Annotated[str | None, typer.Argument(metavar="ADAPTER", help="A folder or a hub id.")] = None,
    out: Annotated[str | None, typer.Argument(metavar="OUT", help="The folder to write.")] = None,
    weight: Annotated[float, typer.Option(help="Scale ADAPTER's update; below 0 subtracts it.", metavar="W")] = 1.0,
    add: Annotated[
        list[str] | None, typer.Option(help="One more adapter, and its weight. Can be repeated.", metavar="ADAPTER[=W]")
    ] = None,
    is_clip: Annotated[bool, typer.Option("--is-clip", help="Not needed: CLIP is recognised from its files.")] = False,
    base_flag: Annotated[
        str | None, typer.Option("--model_name_or_path", metavar="BASE", rich_help_panel=_SCRIPTS)
    ] = None,
    adapter_flag: Annotated[
        str | None, typer.Option("--lora_path", metavar="ADAPTER", rich_help_panel=_SCRIPTS)
    ] = None,
    out_flag: Annotated[str | None, typer.Option("--output_path", metavar="OUT", rich_help_panel=_SCRIPTS)] = None,
    safe_flag: Annotated[
        str | None, typer.Option("--safe_serialization", metavar="True|False", rich_help_panel=_SCRIPTS)
    ] = None,
    **options: Any,
) -> None:
    """Merge one or more LoRA adapters, of peft, ms-swift or PaddleNLP, into their base."""
    # Positional values fill whichever of the three places the flags leave open.
    positional = [value for value in (base, adapter, out) if value is not None]
    places = {"BASE (--model_name_or_path)": base_flag, "ADAPTER (--lora_path)": adapter_flag}
    places["OUT (--output_path)"] = out_flag
    missing = [name for name, value in places.items() if value is None]
    if len(positional) > len(missing):
        twice = " and ".join(name for name in places if name not in missing)
        raise UsageError(f"{twice} given both by position and by flag; give each once")
    if len(positional) < len(missing):
        raise UsageError(f"missing {' and '.join(missing[len(positional) :])}. Usage: lmkin merge BASE ADAPTER OUT")
    base, adapter, out = (positional.pop(0) if value is None else value for value in places.values())

    if safe_flag is not None:
        if safe_flag.lower() not in _TRUTH:
            raise UsageError(f"--safe_serialization must be True or False, not {safe_flag!r}")
        if _TRUTH[safe_flag.lower()] and options.get("safe_serialization") is False:
            raise UsageError("--safe_serialization True contradicts --no-safe-serialization")
        options["safe_serialization"] = _TRUTH[safe_flag.lower()]

    adapters = {adapter: weight}
    for name, its_weight in map(_with_weight, add or ()):
        if name in adapters:
            raise UsageError(f"{name} is given twice; give it once, with the sum of its weights")
        adapters[name] = its_weight

    # Python's last collection walks all of torch, which takes a tenth as long as merging a small model.
    atexit.register(gc.freeze)
    report = merge_adapter(base, adapters, out, **options)
    if is_clip and not any(report.folder.glob("*processor_config.json")):
        logger.warning("--is-clip was given, but neither the base nor the adapter has an image processor to copy")
    print(report)


def _with_weight(given: str) -> tuple[str, float]:
    """A folder's own name may hold an equals sign, as in lr=1e-4."""
    name, sign, weight = given.rpartition("=")
    if not sign or Path(given).expanduser().is_dir():
        return given, 1.0
    try:
        return name, float(weight)
    except ValueError:
        raise UsageError(
            f"--add {given}: there is no such folder, and {weight!r} is no weight like 0.5 or -1"
        ) from None
