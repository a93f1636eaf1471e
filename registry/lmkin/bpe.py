"""The merges of a BPE vocabulary that only ranks its tokens, as sentencepiece, tiktoken and GGUF files do."""

from collections.abc import Mapping

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = dict(zip(range(256, 324), sorted(set(range(256)).difference(_PRINTABLE)), strict=True))
"""A byte-level vocabulary spells the bytes that cannot be printed with the letters from 256 on."""


def merges_in_order(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Such tokenizers join any two neighbours that make a token, so every such split is a merge.

    Among equal ranks they take the leftmost pair, which keeps growing: hence the longer left part first.
    """
    merges = [
        (rank, -cut, token[:cut], token[cut:])
        for token, rank in ranks.items()
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    merges.sort()
    return [merge[2:] for merge in merges]
