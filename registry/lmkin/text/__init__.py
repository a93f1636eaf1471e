"""Tokenizers, the chat profile, and conversations as ids."""
