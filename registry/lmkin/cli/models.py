"""Commands that look at the registry: list, plugins, info and download."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from lmkin import dispatch
from lmkin.cli.console import HubOption, ModelArgument, ModelDirOption, RevisionOption, TrustOption, stderr
from lmkin.errors import LmkinError
from lmkin.registry import registry

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _print_table(rows: Iterable[Sequence[str]]) -> None:
    """Plain columns, never wrapped or cut, so that a name can be copied and the output searched."""
    table = list(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _facts(entry: dispatch.Entry) -> dict[str, Any]:
    spec = entry.spec
    sources = {hub: {"model_id": str(s.model_id), "revision": s.revision} for hub, s in entry.sources().items()}
    return {**asdict(spec), "plugin": entry.plugin.name, "sources": sources, "lora_targets": entry.lora_targets()}


def list_models(as_json: JsonOption = False) -> None:
    """List the models that the installed plugins offer."""
    entries = dispatch.entries()
    if not as_json:
        rows = [(e.name, e.plugin.name, e.spec.dtype or "-", e.spec.description) for e in entries]
        _print_table([("NAME", "PLUGIN", "DTYPE", "DESCRIPTION"), *rows])
        return
    facts = []
    for entry in entries:
        try:
            facts.append(_facts(entry))
        except LmkinError as error:
            stderr.print(f"warning: {error}", style="yellow")
    json.dump(facts, sys.stdout, indent=2, ensure_ascii=False, default=str)
    print()


def plugins() -> None:
    """List the installed plugins, and what is wrong with any that are broken."""
    rows = [
        (plugin.name, plugin.origin, str(len(plugin.specs)), f"broken: {plugin.problem}" if plugin.problem else "ok")
        for plugin in registry().plugins.values()
    ]
    _print_table([("PLUGIN", "PACKAGE", "MODELS", "STATUS"), *rows])


def info(
    model: ModelArgument, hub: HubOption = None, revision: RevisionOption = None, model_dir: ModelDirOption = None
) -> None:
    """Show a model's family, plugin, hub ids, LoRA targets and size, and whether it is cached."""
    from lmkin import hubs
    from lmkin.checkpoints.layout import entry_file, weight_files
    from lmkin.resolve import locate, resolve

    hub = hubs.chosen_hub(hub)
    entry, target = locate(model, ownerless_ids=False, hub=hub)
    folder, weight_bytes, rows = None, None, []
    if model_dir is not None or isinstance(target, Path):
        resolved = resolve(model, model_dir=model_dir, hub=hub)
        entry, folder = resolved.entry, resolved.folder
        cached = f"yes, a local folder: {folder}"
    else:
        if entry is None:  # Only its files can say what an unlisted id is.
            resolved = resolve(model, hub=hub, revision=revision, weights=False)
            entry, weight_bytes = resolved.entry, resolved.weight_bytes
            rows.append((str(resolved.hub), f"{resolved.model_id} ({resolved.revision})"))
        snapshot = hubs.cached_model(target, hub=hub, revision=revision)
        folder = snapshot.folder if snapshot else None
        cached = f"yes, from {snapshot.hub}: {folder}" if snapshot else "no"
    if folder is not None and entry_file(folder) is not None:
        weight_bytes = sum(file.stat().st_size for file in weight_files(folder))

    size = f"{weight_bytes / 1e9:.3g} GB of weights" if weight_bytes else "unknown"
    if entry is None:
        rows = [("name", model), ("plugin", "none: transformers' own classes"), *rows, ("LoRA targets", "all linear")]
    else:
        spec = entry.spec
        if spec.parameters and not weight_bytes:
            size = f"about {spec.parameters / 1e9:.3g} billion parameters"
        rows = [
            ("name", entry.name),
            ("description", spec.description or "-"),
            ("family", spec.family or entry.plugin.name),
            ("plugin", f"{entry.plugin.name} ({entry.plugin.origin})"),
            *(rows or [(h, f"{s.model_id} ({s.revision or 'default branch'})") for h, s in entry.sources().items()]),
            ("dtype", spec.dtype or "the checkpoint's own"),
            ("LoRA targets", ", ".join(entry.lora_targets()) or "all linear"),
        ]
    _print_table([*rows, ("size", size), ("cached", cached)])


def download(
    model: ModelArgument, hub: HubOption = None, revision: RevisionOption = None, trust_remote_code: TrustOption = False
) -> None:
    """Download a model, or bring its cached copy up to date, and print its folder."""
    from lmkin.hubs import Access
    from lmkin.resolve import resolve

    resolved = resolve(
        model,
        hub=hub,
        revision=revision,
        trust_remote_code=trust_remote_code,
        ownerless_ids=False,
        access=Access(refresh=True),
    )
    print(resolved.folder)
