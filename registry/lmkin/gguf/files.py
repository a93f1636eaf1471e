"""Which files, in a folder or on a hub, hold a model."""

import re
from collections.abc import Iterable
from pathlib import Path

_SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


def is_gguf_name(name: str | Path) -> bool:
    return str(name).lower().endswith(".gguf")


def part_names(name: str) -> list[str]:
    """The names of all the parts of a split file, from that of any one. A whole file is its own only part."""
    if (match := _SPLIT_NAME.fullmatch(name)) is None or not int(match[3]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in range(1, int(match[3]) + 1)]


def first_parts(names: Iterable[str]) -> list[str]:
    """One name for each GGUF file among `names`, however many parts it has."""
    return sorted({part_names(name)[0] for name in names if is_gguf_name(name)})


def models_among(names: Iterable[str], wanted: str) -> list[str]:
    """The first part of each file that `wanted` may mean: a path, a type such as `Q4_K_M`, or nothing for any."""
    files = first_parts(names)
    if is_gguf_name(wanted):
        return [name for name in files if name.lower() == part_names(wanted)[0].lower()]
    # Projectors for images and importance matrices lie beside the models.
    files = [name for name in files if not re.search(r"mmproj|imatrix\.gguf", name.lower())]
    ending = rf"(?:^|[-./]|_(?!k|\d)){re.escape(wanted.lower())}(?:-\d+-of-\d+)?\.gguf$" if wanted else ""
    return [name for name in files if re.search(ending, name.lower())]
