"""Where transformers 5.27's tokenizer classes give other ids than the files that they were loaded from."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

from lmkin.checkpoints.textfile import read_text


def restore_pre_tokenizer(tokenizer: Any, saved: Path) -> None:
    """`GPT2Tokenizer` replaces the saved splitting rules by GPT-2's, so SmolLM2, for one, gets other ids."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None and isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel) and saved.is_file():
        own = Tokenizer.from_str(read_text(saved, "utf-8")).pre_tokenizer
        if isinstance(own, pre_tokenizers.Sequence):
            backend.pre_tokenizer = own
