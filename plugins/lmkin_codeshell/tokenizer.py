"""CodeShell's tokenizer. It calls itself GPT-2's, but splits off every digit, which only tokenizer.json says."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lmkin.checkpoints.jsonfile import read_json
from lmkin.checkpoints.textfile import read_text
from lmkin.errors import CheckpointError
from lmkin.modeling import build_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def codeshell_tokenizer(model_dir: Path, chat_template: str | None) -> PreTrainedTokenizerBase:
    vocabulary = "tokenizer.json" if (model_dir / "tokenizer.json").is_file() else "vocab.json"
    named: dict[str, Any] = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"), "<|endoftext|>")
    return build_tokenizer(model_dir, vocabulary, _convert, chat_template=chat_template, **named)


def _convert(path: Path) -> Tokenizer:
    try:
        if path.name == "tokenizer.json":
            tokenizer = Tokenizer.from_str(read_text(path, "utf-8"))
        else:
            lines = read_text(path.with_name("merges.txt"), "utf-8").splitlines()
            merges: list[Any] = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
            tokenizer = Tokenizer(models.BPE(read_json(path), merges))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise CheckpointError(f"{path} cannot be loaded: {error}") from error
    # Set anew, since transformers 5 saves GPT-2's rule in its place.
    digits, words = pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([digits, words]), decoders.ByteLevel()
    return tokenizer
