"""A tiktoken ranks file as a `tokenizers` tokenizer with the same ids."""

import binascii
from collections.abc import Sequence
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from lmkin.bpe import BYTE_OF, merges_in_order
from lmkin.checkpoints.textfile import read_text
from lmkin.errors import CheckpointError


def convert_tiktoken(path: Path, pattern: str, special_tokens: Sequence[str] = (), *, rank_count: int = 0) -> Tokenizer:
    """`pattern` splits text before merging. `special_tokens` take the ids that follow the ranks.

    A file that is cut at a line's end looks whole, so `rank_count` says how many ranks it must at least have.
    """
    ranks = _read_ranks(path)
    if len(ranks) < rank_count:
        raise CheckpointError(
            f"{path} is cut short: it has {len(ranks)} tokens, and the model's special tokens start at {rank_count}. "
            "Download or copy it again."
        )
    # tiktoken takes a part that is a token whole, without asking whether merges would reach it.
    tokenizer = Tokenizer(models.BPE(ranks, merges_in_order(ranks), ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in special_tokens])
    return tokenizer


def _read_ranks(path: Path) -> dict[str, int]:
    printable = {byte: chr(byte) for byte in range(256)} | {byte: chr(letter) for letter, byte in BYTE_OF.items()}
    ranks = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            ranks[binascii.a2b_base64(token, strict_mode=True).decode("latin-1").translate(printable)] = int(rank)
        except ValueError as error:
            raise CheckpointError(f"{path}, line {number}: expected a base64 token and its rank") from error
    if sorted(ranks.values()) != list(range(len(ranks))) or not ranks.keys() >= set(printable.values()):
        raise CheckpointError(f"{path} is incomplete: it needs every byte, and ranks that count from 0 without a gap")
    return ranks
