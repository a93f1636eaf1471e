"""Conversations: turning them into ids in which users' text stays text, and streaming a model's replies."""

from lmkin.chat.conversation import Conversation

__all__ = ["Conversation"]
