from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from transformers import StoppingCriteriaList

from lmkin.chat.vendor_calls import Exchange, Rounds, VendorCalls, as_messages
from lmkin.modeling import DecoderConfig, DecoderForCausalLM
from lmkin_qwen import chat_format, describe_decoder

_SYSTEM = "You are a helpful assistant."
_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class QWenConfig(DecoderConfig):
    model_type = "qwen"
    describe = describe_decoder
    tokenizer_classes = ("QWenTokenizer",)

    use_flash_attn: bool | str | None = None  # Scripts pass it. `attn_implementation` decides.

    def __post_init__(self, **kwargs: Any) -> None:
        # Without these keys in the config, the keywords of the same names reach `from_pretrained`.
        super().__post_init__(**{key: value for key, value in kwargs.items() if key not in _PRECISIONS})


class QWenLMHeadModel(VendorCalls, DecoderForCausalLM):
    config_class = QWenConfig

    @classmethod
    def from_pretrained(cls, source: Any, *arguments: Any, **options: Any) -> Any:
        for switch, dtype in _PRECISIONS.items():
            if options.pop(switch, False) and source is not None:
                options["dtype"] = dtype
        return super().from_pretrained(source, *arguments, **options)

    def generate(self, *arguments: Any, stop_words_ids: Sequence[Sequence[int]] | None = None, **options: Any) -> Any:
        """A row also ends after any of the runs of tokens in `stop_words_ids`."""
        config = options.get("generation_config") or self.generation_config
        if words := stop_words_ids or getattr(config, "stop_words_ids", None):
            criteria = [*(options.get("stopping_criteria") or ()), partial(_ends_with, words)]
            options["stopping_criteria"] = StoppingCriteriaList(criteria)
        return super().generate(*arguments, **options)

    def chat(
        self,
        tokenizer: Any,
        query: str,
        history: Rounds | None = None,
        system: str = _SYSTEM,
        append_history: bool = True,
        stream: bool = False,
        **options: Any,
    ) -> tuple[str, list[Any]] | Iterator[str]:
        """The reply and the new history."""
        if stream:
            return self.chat_stream(tokenizer, query, history, system, **options)
        reply = self._exchange(tokenizer, query, history, system, options).whole().strip()
        return reply, [*(history or ()), *([(query, reply)] if append_history else ())]

    def chat_stream(
        self, tokenizer: Any, query: str, history: Rounds | None = None, system: str = _SYSTEM, **options: Any
    ) -> Iterator[str]:
        return self._exchange(tokenizer, query, history, system, options).growing()

    def _exchange(
        self, tokenizer: Any, query: str, history: Rounds | None, system: str, options: dict[str, Any]
    ) -> Exchange:
        config = options.get("generation_config") or self.generation_config
        window = options.pop("max_window_size", None) or getattr(config, "max_window_size", None)
        if words := [word for word in getattr(config, "stop_words_ids", None) or () if word != [tokenizer.eod_id]]:
            options["stop_words_ids"] = options.get("stop_words_ids") or words
        messages = as_messages(history, query, system=system)
        if window and tokenizer.chat_template:
            # As the vendor does, keep the latest rounds that fit in the window beside the system message.
            used, start = len(tokenizer.apply_chat_template(messages[:1])["input_ids"]) - 1, len(messages) - 1
            opening = used + 1
            while start > 1:
                latest = [messages[0], *messages[start - 2 : start]]
                used += len(tokenizer.apply_chat_template(latest)["input_ids"]) - opening
                if used >= window:
                    break
                start -= 2
            messages = [messages[0], *messages[start:]]
        return Exchange(self, tokenizer, messages, options, stop_tokens=chat_format().stop_tokens)


def _ends_with(words: Sequence[Sequence[int]], ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    ends = [any(row[-len(word) :].tolist() == list(word) for word in words) for row in ids]
    return torch.tensor(ends, device=ids.device)
