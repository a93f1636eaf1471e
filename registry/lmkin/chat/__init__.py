"""A conversation with a model."""

from lmkin.chat.conversation import Conversation

__all__ = ["Conversation"]
