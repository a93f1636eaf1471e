"""The helpers that the vendor's tokenizer class has."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import BatchEncoding

from lmkin.chat.vendor_calls import Rounds, as_messages
from lmkin.errors import UsageError
from lmkin.modeling import FamilyTokenizer
from lmkin_chatglm2 import chat_format


class ChatGLMTokenizer(FamilyTokenizer):
    """The helpers of all three generations."""

    def get_command(self, token: str) -> int:
        spelling = {"<bos>": "<s>", "<eos>": self.eos_token, "<pad>": self.pad_token}.get(token, token)
        if (index := self.backend_tokenizer.token_to_id(spelling)) is None:
            raise UsageError(f"{token!r} is not a special token of this model.")
        return int(index)

    def get_prefix_tokens(self) -> list[int]:
        return list(self.encode(""))

    def build_inputs_with_special_tokens(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        ending = [] if token_ids_1 is None else [*token_ids_1, self.eos_token_id]
        return [*self.get_prefix_tokens(), *token_ids_0, *ending]

    def build_prompt(self, query: str, history: Rounds | None = None) -> str:
        """ChatGLM2's, without the two opening tokens."""
        messages, template = as_messages(history, query), chat_format("chatglm2-6b").template
        prompt = self.apply_chat_template(messages, chat_template=template, tokenize=False, add_generation_prompt=True)
        return str(prompt).removeprefix("[gMASK]sop")

    def build_single_message(self, role: str, metadata: str, message: str, tokenize: bool = True) -> list[int] | str:
        marker = self.get_command(f"<|{role}|>")
        if not tokenize:
            return f"<|{role}|>{metadata}\n{message}"
        return [marker, *self.text_ids(f"{metadata}\n"), *self.text_ids(message)]

    def build_chat_input(
        self, query: str, history: Sequence[Mapping[str, Any]] | None = None, role: str = "user"
    ) -> BatchEncoding:
        messages = [*(history or ()), {"role": role, "content": query}]
        ids = self.conversation_ids(messages)
        columns = {"input_ids": [ids], "attention_mask": [[1] * len(ids)], "position_ids": [list(range(len(ids)))]}
        return BatchEncoding(columns, tensor_type="pt")
