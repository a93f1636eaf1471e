"""CodeShell's tokenizer. It calls itself GPT-2's, but splits off every digit, which only tokenizer.json says."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerBase

from lmkin.errors import CheckpointError
from lmkin.modeling import CLEAN_UP, build_tokenizer


def codeshell_tokenizer(model_dir: Path, chat_template: str | None) -> PreTrainedTokenizerBase:
    vocabulary = "tokenizer.json" if (model_dir / "tokenizer.json").is_file() else "vocab.json"
    named = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"), "<|endoftext|>")
    return build_tokenizer(model_dir, vocabulary, _convert, chat_template=chat_template, **named, **CLEAN_UP)


def _convert(path: Path) -> Tokenizer:
    try:
        if path.name == "tokenizer.json":
            tokenizer = Tokenizer.from_file(str(path))
        else:
            tokenizer = Tokenizer(models.BPE.from_file(str(path), str(path.with_name("merges.txt"))))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise CheckpointError(f"{path} cannot be loaded: {error}") from error
    # Set anew, since transformers 5 saves GPT-2's rule in its place.
    digits, words = pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([digits, words]), decoders.ByteLevel()
    return tokenizer
