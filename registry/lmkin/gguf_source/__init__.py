"""A GGUF file as a model folder: its config and tokenizer, and a link to its weights. Imports no torch."""

from lmkin.gguf_source.config import read_gguf_config, target_of
from lmkin.gguf_source.folder import folder_for, gguf_in

__all__ = ["folder_for", "gguf_in", "read_gguf_config", "target_of"]
