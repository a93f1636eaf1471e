"""Knowing that a checkpoint is whole. Trainer would go on without a file that it does not find, to other weights."""

import json
import zipfile
import zlib
from pathlib import Path

from lmkin.checkpoints.checksum import size_and_crc
from lmkin.checkpoints.jsonfile import read_json
from lmkin.checkpoints.layout import PEFT_FILES
from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import LmkinError

SEAL = ".complete"
"""Written last, so a checkpoint that a kill cut short never has it. It lists each file's size and CRC-32."""
_NEEDED = ("adapter_config.json", "adapter_model.safetensors", "optimizer.pt", "scheduler.pt", "trainer_state.json")


def seal(checkpoint: Path) -> None:
    listing = {file.name: _checksum(file) for file in sorted(checkpoint.iterdir()) if file.is_file()}
    draft = checkpoint / f"{SEAL}.draft"
    draft.write_text(json.dumps(listing), encoding="ascii")
    draft.replace(checkpoint / SEAL)


def is_sealed(checkpoint: Path) -> bool:
    return (checkpoint / SEAL).is_file()


def damage(checkpoint: Path) -> str | None:
    """What is wrong with it, if anything."""
    if not is_sealed(checkpoint):
        return "it was not written to its end"
    try:
        listing = read_json(checkpoint / SEAL)
    except LmkinError:
        listing = {}  # The first release left the seal empty.
    random_states = [file.name for file in checkpoint.glob("rng_state*.pth")] or ["rng_state.pth"]
    for name in dict.fromkeys([*listing, *_NEEDED, *random_states]):
        file = checkpoint / Path(name).name
        if not file.is_file():
            return f"{file.name} is missing"
        if not file.stat().st_size:
            return f"{file.name} is empty"
        if not (_checksum(file) == listing[name] if name in listing else _opens(file)):
            return f"{file.name} is damaged"
    return None


def _checksum(file: Path) -> list[int]:
    with file.open("rb") as stream:
        return list(size_and_crc(stream))


def _opens(file: Path) -> bool:
    try:
        if file.suffix == ".json":
            return bool(read_json(file))
        if file.suffix == ".safetensors":
            return bool(Checkpoint(file.parent, PEFT_FILES).tensors)
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except (LmkinError, OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error):
        return False
