"""The transformers class that a vendor's tokenizer is built on."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import TokenizersBackend

from lmkin.checkpoints.jsonfile import read_json, write_json
from lmkin.text.encoding import encode_conversation, encode_text


class FamilyTokenizer(TokenizersBackend):
    """The base of a tokenizer that has its vendor's helpers. What it saves still opens without lmkin."""

    def conversation_ids(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The prompt for the next reply. Text that spells a control token stays text."""
        return encode_conversation(self, messages, add_generation_prompt=True).ids

    def text_ids(self, text: str) -> list[int]:
        """With no control token recognised, and none added."""
        return encode_text(self, text, add_special_tokens=False)

    def save_pretrained(self, save_directory: str | Path, *arguments: Any, **options: Any) -> tuple[str, ...]:
        files: tuple[str, ...] = super().save_pretrained(save_directory, *arguments, **options)
        for path in (Path(file) for file in files if file.endswith("tokenizer_config.json")):
            write_json(path, read_json(path) | {"tokenizer_class": TokenizersBackend.__name__})
        return files
