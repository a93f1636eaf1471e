"""The merges of a BPE vocabulary that only ranks its tokens, as sentencepiece, tiktoken and GGUF files do."""

from collections.abc import Mapping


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
