"""JSON files as people and tools really save them."""

import json
from pathlib import Path
from typing import Any

from lmkin.errors import CheckpointError, StorageError

MAX_BYTES = 256 * 2**20
MAX_DEPTH = 100


def read_json(path: str | Path) -> dict[str, Any]:
    """The object in a UTF-8, UTF-16 or UTF-32 file, with or without a byte order mark."""
    path = Path(path)
    try:
        if path.exists() and not path.is_file():
            raise StorageError(f"{path} is not a file")
        if path.stat().st_size > MAX_BYTES:
            raise CheckpointError(f"{path} is larger than the {MAX_BYTES // 2**20} MiB allowed for a JSON file")
        raw = path.read_bytes()
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error
    return parse_json(raw, str(path))


def read_optional_json(path: Path) -> dict[str, Any]:
    """Like `read_json`, but an absent file is an empty object."""
    return read_json(path) if path.exists() else {}


def parse_json(raw: bytes, source: str) -> dict[str, Any]:
    """The object in `raw`. Errors name `source`."""
    if not raw.strip():
        raise CheckpointError(f"{source} is empty")
    too_deep = CheckpointError(f"{source} is nested more than {MAX_DEPTH} levels deep")
    try:
        data = json.loads(raw)
    except json.JSONDecodeError as error:
        raise CheckpointError(
            f"{source} is not valid JSON: line {error.lineno}, column {error.colno}: {error.msg}"
        ) from None
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        line = raw.count(b"\n", 0, error.start) + 1 if isinstance(error, UnicodeDecodeError) else None
        raise CheckpointError(f"{source} is not valid JSON: {f'line {line} is not UTF-8' if line else error}") from None
    if not isinstance(data, dict):
        raise CheckpointError(f"{source} must hold a JSON object, not {type(data).__name__}")
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return data
    raise too_deep


def write_json(path: str | Path, data: dict[str, Any]) -> None:
    """Write `data` as indented UTF-8, keeping the order of its keys."""
    text = json.dumps(data, indent=2, ensure_ascii=False) + "\n"
    # A lone surrogate has no UTF-8 form, and its backslash form is JSON's own escape.
    Path(path).write_bytes(text.encode("utf-8", "backslashreplace"))
