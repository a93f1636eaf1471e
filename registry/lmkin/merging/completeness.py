"""Whether the base is whole. A merge copies what it does not change, so it would pass a gap on without a word."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

from lmkin.checkpoints.side_files import PROCESSOR_FILES, TEMPLATE_FILES, TOKENIZER_FILES, VOCABULARY_FILES, matches
from lmkin.errors import CheckpointError
from lmkin.weights.encoding import Weights
from lmkin.weights.experts import unstacked
from lmkin.weights.tensor import LazyTensor

_LFS_POINTER = b"version https://git-lfs."
LAYER_COUNT_KEYS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_IN_A_LAYER = re.compile(r"((?:\w+\.)*?(?:layers?|h|blocks?)\.)(\d{1,6})\.(.+)")


def check_described_tensors(base: Weights) -> None:
    """For a decoder that a plugin describes, stored under the names of the description."""
    architecture = base.architecture
    if architecture is None:
        return
    names, present = architecture.names, set(unstacked(base.tensors, architecture))
    if not any(name.startswith(f"{names.blocks}.") for name in present):
        return
    tied = {f"{names.embedding}.weight", f"{names.head}.weight"}
    if architecture.tied_head and present & tied:
        present |= tied
    if re.search("Classification|QuestionAnswering|Reward", str(base.config.get("architectures"))):
        present.add(f"{names.head}.weight")
    refuse_missing(base, [name for name in architecture.tensor_shapes() if name not in present])


def check_alike_layers(base: Weights) -> None:
    """For a model that nothing describes, whose layers can only be held against each other.

    Layers may be of several kinds. One is taken to be broken if it alone is another without some of its tensors.
    """
    stacks: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name in base.tensors:
        if (found := _IN_A_LAYER.fullmatch(name)) and not name.endswith(("inv_freq", "masked_bias")):
            stacks[found[1]][int(found[2])].add(found[3])
    stated = next((base.config[key] for key in LAYER_COUNT_KEYS if type(base.config.get(key)) is int), 0)
    for prefix, layers in stacks.items():
        count = max(max(layers) + 1, stated if len(stacks) == 1 else 0)
        if (absent := next((number for number in range(count) if number not in layers), None)) is not None:
            refuse_missing(base, [f"all of {prefix}{absent}"])
        kinds = Counter(map(frozenset, layers.values()))
        for number, names in layers.items():
            fuller = [kind for kind in kinds if names < kind] if kinds[frozenset(names)] == 1 else []
            if lacking := sorted(min(fuller, key=len, default=names) - names):
                raise CheckpointError(
                    f"{base.name} lacks {prefix}{number}.{lacking[0]}, which its other layers have; fetch it again. If "
                    "the model is made that way, describe it in a plugin (`lmkin new-plugin`)"
                )


def damaged(tensor: LazyTensor) -> CheckpointError:
    return CheckpointError(f"{tensor.label} holds NaN or infinite values, so the base is damaged; fetch it again")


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
