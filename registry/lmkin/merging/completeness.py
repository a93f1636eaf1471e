"""Whether the base is whole. A merge copies what it does not change, so it would pass a gap on without a word."""

import re
from collections.abc import Mapping
from pathlib import Path

from lmkin.checkpoints.side_files import PROCESSOR_FILES, TEMPLATE_FILES, TOKENIZER_FILES, VOCABULARY_FILES, matches
from lmkin.errors import CheckpointError
from lmkin.weights.encoding import Weights
from lmkin.weights.experts import unstacked

_LFS_POINTER = b"version https://git-lfs."


def check_described_tensors(base: Weights) -> None:
    """For a decoder that a plugin describes, stored under the names of the description."""
    architecture = base.architecture
    if architecture is None or not any(name.startswith(f"{architecture.names.blocks}.") for name in base.tensors):
        return
    names = architecture.names
    needed = [f"{path}.{kind}" for path, layer in architecture.layers() for kind in layer.shapes]
    present = set(unstacked(base.tensors, architecture))
    tied = {f"{names.embedding}.weight", f"{names.head}.weight"}
    if architecture.tied_head and present & tied:
        present |= tied
    if re.search("Classification|QuestionAnswering|Reward", str(base.config.get("architectures"))):
        present.add(f"{names.head}.weight")
    refuse_missing(base, [name for name in needed if name not in present])


def refuse_missing(base: Weights, missing: list[str]) -> None:
    if missing:
        more = f" and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
        raise CheckpointError(f"{base.name} lacks {missing[0]}{more}, which its config.json calls for; fetch it again")


def check_side_files(files: Mapping[str, Path]) -> None:
    """Without parsing a vocabulary, which can take longer than the merge."""
    for name, file in files.items():
        if not matches(name, (*TOKENIZER_FILES, *TEMPLATE_FILES, *PROCESSOR_FILES)):
            continue
        with file.open("rb") as stream:
            start = stream.read(len(_LFS_POINTER))
            stream.seek(max(file.stat().st_size - 256, 0))
            end = stream.read().rstrip()
        if start == _LFS_POINTER:
            raise CheckpointError(f"{file} is a Git LFS pointer, not the file itself; run `git lfs pull`")
        is_cut = not start or (name.endswith(".json") and not end.rstrip(b"\0\r\n").endswith((b"}", b"]")))
        if is_cut and matches(name, VOCABULARY_FILES) and name != "merges.txt":
            raise CheckpointError(f"{file} is empty or cut short; fetch it again")
