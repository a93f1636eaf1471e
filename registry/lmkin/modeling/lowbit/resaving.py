"""Whether a folder holds an earlier save of the model being saved, which may be replaced unasked."""

import hashlib
import json
from pathlib import Path

from lmkin.checkpoints.claim import stamp
from lmkin.checkpoints.fingerprint import fingerprint
from lmkin.checkpoints.provenance import Provenance
from lmkin.checkpoints.reader import Checkpoint, row_chunks
from lmkin.checkpoints.side_files import TEMPLATE_FILES, TOKENIZER_FILES, side_files
from lmkin.errors import LmkinError
from lmkin.weights.low_bit import CONFIG_KEY

SOURCE_KEY = "lmkin_source"


class Lineage:
    """What a model was made from, and the saves that it has itself read or written."""

    def __init__(self, folder: Path) -> None:
        self.source, self.provenance = "", Provenance()
        self._own_saves: list[object] = []
        try:
            checkpoint = Checkpoint(folder)
        except LmkinError:  # Weights in a plugin's own format.
            return
        if CONFIG_KEY in checkpoint.metadata:
            self.source, self.provenance = str(checkpoint.metadata.get(SOURCE_KEY, "")), Provenance.of(checkpoint)
            self.remember(folder)
        else:
            weights = fingerprint(checkpoint)
            self.provenance, digest = Provenance.of_a_copy(checkpoint, weights), hashlib.sha256(weights.encode())
            for file in side_files(folder, (*TOKENIZER_FILES, *TEMPLATE_FILES)).values():
                digest.update(file.read_bytes())
            self.source = digest.hexdigest()[:32]

    def remember(self, folder: Path) -> None:
        self._own_saves.append(_state(Checkpoint(folder)))

    def owns(self, folder: Path, staged: Path | None = None) -> bool:
        """Without the new save in `staged` to compare with, this only rules out what it can."""
        try:
            saved = Checkpoint(folder)
            if CONFIG_KEY not in saved.metadata:
                return False
            if _state(saved) in self._own_saves:
                return True
            source = saved.metadata.get(SOURCE_KEY)
            if source and source != self.source:
                return False
            # The source's digest only samples its weights, and the model may have changed since it was loaded.
            return staged is None or _agree(saved, Checkpoint(staged), everywhere=not source)
        except (LmkinError, json.JSONDecodeError):
            return False


def _state(checkpoint: Checkpoint) -> object:
    return [(file.resolve(), stamp(file)) for file in checkpoint.files]


def _agree(old: Checkpoint, new: Checkpoint, *, everywhere: bool) -> bool:
    """Whether the tensors that both store in the same form, or else all tensors, have the same bytes."""
    forms = [json.loads(side.metadata[CONFIG_KEY]) for side in (old, new)]
    if old.tensors.keys() != new.tensors.keys():
        return False
    for name, info in old.tensors.items():
        if (info.dtype, forms[0].get(name)) != (new.tensors[name].dtype, forms[1].get(name)):
            if everywhere:
                return False
        elif info.shape != new.tensors[name].shape or not all(
            old.read(name, rows).equal(new.read(name, rows)) for rows in row_chunks(info.shape)
        ):
            return False
    return True
