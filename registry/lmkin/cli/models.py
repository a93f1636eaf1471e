"""Commands that look at the registry: list, plugins and download."""

import json
import shutil
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Annotated, Any

import typer

from lmkin.cli.console import HubOption, ModelArgument, RevisionOption, TrustOption, stderr
from lmkin.errors import LmkinError
from lmkin.host import dispatch
from lmkin.host.registry import canonical, registry

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_table(rows: Iterable[Sequence[str]]) -> None:
    """Plain columns, never wrapped or cut, so that a name can be copied and the output searched."""
    table = list(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _facts(entry: dispatch.Entry) -> dict[str, Any]:
    spec = entry.spec
    sources = {hub: {"model_id": str(s.model_id), "revision": s.revision} for hub, s in entry.sources().items()}
    return {**asdict(spec), "plugin": entry.plugin.name, "sources": sources, "lora_targets": entry.lora_targets()}


def _matches(entry: dispatch.Entry, words: list[str]) -> bool:
    text = canonical(f"{entry.spec.name} {entry.spec.family or ''} {entry.spec.description}")
    return all(canonical(word) in text for word in words)


def _names(entries: list[dispatch.Entry]) -> list[str]:
    """As `Entry.name`, which searches the whole registry for each."""
    counts = Counter(canonical(entry.spec.name) for entry in dispatch.entries())
    return [entry.spec.name if counts[canonical(entry.spec.name)] == 1 else entry.name for entry in entries]


def _print_models(entries: list[dispatch.Entry]) -> None:
    rows = [
        (name, e.plugin.name, _billions(e.spec.parameters), e.spec.dtype or "-", e.spec.description)
        for name, e in zip(_names(entries), entries, strict=True)
    ]
    print_table([("NAME", "PLUGIN", "SIZE", "DTYPE", "DESCRIPTION"), *rows])


def _billions(parameters: float | None) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters else "-"


def _print_families(entries: list[dispatch.Entry]) -> None:
    families = defaultdict(list)
    for name, entry in zip(_names(entries), entries, strict=True):
        families[entry.spec.family or entry.plugin.name].append(name)
    indent, width = max(map(len, families), default=0) + 2, shutil.get_terminal_size().columns - 1
    for family, names in sorted(families.items(), key=lambda item: canonical(item[0]).replace("-", " ")):
        lines = textwrap.wrap("  ".join(names), max(width - indent, 20), break_on_hyphens=False, break_long_words=False)
        print(family.ljust(indent) + f"\n{' ' * indent}".join(lines))
    print("\n`lmkin list WORD` gives details of the names that match, and `lmkin info NAME` of one.")


def list_models(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[WORD]...", help="List only the models that match all of these.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the models that the installed plugins offer: in a terminal by family, and with a word in full."""
    entries = [entry for entry in dispatch.entries() if _matches(entry, words or [])]
    if words and not entries:
        raise dispatch.unknown_name(" ".join(words))
    if not as_json:
        (_print_families if sys.stdout.isatty() and not words else _print_models)(entries)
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
    print_table([("PLUGIN", "PACKAGE", "MODELS", "STATUS"), *rows])


def download(
    model: ModelArgument, hub: HubOption = None, revision: RevisionOption = None, trust_remote_code: TrustOption = False
) -> None:
    """Download a model, or bring its cached copy up to date, and print its folder."""
    from lmkin.host.resolve import resolve
    from lmkin.hubs import Access

    resolved = resolve(
        model,
        hub=hub,
        revision=revision,
        trust_remote_code=trust_remote_code,
        ownerless_ids=False,
        access=Access(refresh=True),
    )
    print(resolved.folder)
