#!/usr/bin/env python3
"""Rewrites the generated parts of the README and the docs. Run it with lmkin installed, and no other plugins.

A code block after `<!-- file: PATH -->` gets that file, the table after `<!-- families -->` the registry's jobs, and
the table after `<!-- names -->` its names.
"""

import re
from pathlib import Path

from lmkin.host import dispatch
from lmkin.kit.jobs import jobs_by_family

ROOT = Path(__file__).resolve().parent.parent
PAGES = (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
BLOCK = re.compile(r"(<!-- file: (\S+) -->\n```\w+\n).*?(```)", re.DOTALL)
TABLE = re.compile(r"(<!-- (families|names) -->\n)(?:\|.*\n)*")


def cell(works: dict[str, bool]) -> str:
    """Where a family's names differ, the fewest words that tell them apart."""
    if len(set(works.values())) == 1:
        return "yes" if all(works.values()) else "no"
    lacking = [name for name in works if not works[name]]
    words = {name: set(name.split("-")) for name in works}
    for wanted, opening in ((False, "not "), (True, "only ")):
        these, others = ([words[name] for name in works if works[name] is side] for side in (wanted, not wanted))
        telling = set.intersection(*these).difference(*others) if len(lacking) > 1 else set()
        if telling := {word for word in telling if not all(word in name for name in works)}:
            return f"{opening}`{min(telling)}`"
    return "not " + ", ".join(f"`{name}`" for name in lacking)


def families_table() -> str:
    header = (
        "Family",
        "Names",
        "Chat, serve, tune, merge, quantise, evaluate",
        "Fast path",
        "To GGUF",
        "To transformers",
    )
    rows = [header, ("---",) * len(header)]
    for family, names in sorted(jobs_by_family().items(), key=lambda item: item[0].lower().replace("-", " ")):
        columns = ("fast_path", "gguf", "transformers")
        cells = (cell({name: getattr(jobs, job).works for name, jobs in names.items()}) for job in columns)
        rows.append((family, str(len(names)), "yes", *cells))
    return markdown(rows)


def names_table() -> str:
    """A row for the names that share their owners on the hubs, their dtype and their targets."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for entry in sorted(dispatch.entries(), key=lambda entry: entry.plugin.name):
        owners, repositories = [], []
        for source in entry.sources().values():
            owner, _, repository = source.model_id.partition("/")
            owners.append(owner)
            repositories.append(repository + (f"@{source.revision}" if source.revision else ""))
        targets = ", ".join(f"`{name}`" for name in entry.lora_targets())
        shared = (entry.plugin.name if owners else "", by_hub(owners), entry.spec.dtype or "", targets)
        spelt_otherwise = "" if set(map(str.lower, repositories)) <= {entry.name} else f" ({by_hub(repositories)})"
        groups.setdefault(shared, []).append(f"`{entry.name}`{spelt_otherwise}")
    rows = [(", ".join(names), *shared[1:]) for shared, names in groups.items()]
    header = ("Names (repositories)", "Owner", "dtype", "LoRA targets")
    return markdown([header, ("---",) * len(header), *rows])


def by_hub(values: list[str]) -> str:
    return "; ".join(dict.fromkeys(values))


def markdown(rows: list[tuple[str, ...]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def updated(page: Path) -> str:
    text = BLOCK.sub(lambda block: block[1] + (ROOT / block[2]).read_text("utf-8") + block[3], page.read_text("utf-8"))
    return TABLE.sub(lambda table: table[1] + {"families": families_table, "names": names_table}[table[2]](), text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(updated(page), "utf-8")
