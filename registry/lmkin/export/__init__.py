"""Writing a model in forms that run without lmkin: stock transformers, and GGUF for llama.cpp and Ollama."""

from lmkin.export.job import export_model

__all__ = ["export_model"]
