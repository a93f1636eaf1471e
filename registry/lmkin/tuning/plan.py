"""All of a run that can be known without the weights."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lmkin.data.chat_setup import ChatSetup, set_up_chat
from lmkin.data.examples import Example
from lmkin.data.tokens import TokenizedExample, tokenize
from lmkin.errors import UsageError
from lmkin.host.resolve import ResolvedModel
from lmkin.text.loading import load_tokenizer
from lmkin.tuning.settings import TuneSettings
from lmkin.weights.folder import is_quantized

logger = logging.getLogger(__name__)

DEFAULT_MAX_LENGTH = 4096


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    tokenizer: Any
    chat: ChatSetup | None
    """None if all examples are plain text."""
    training: list[TokenizedExample]
    held_out: list[TokenizedExample]
    first: TokenizedExample
    folder: Path
    """Of the files that the tokenizer was made from."""
    cut: int
    dropped: int
    max_length: int
    steps: int

    def digest(self) -> str:
        """Of the tokens, so the same for any spelling of the same examples."""
        digest = hashlib.sha256()
        for example in (*self.training, *self.held_out):
            digest.update(len(example).to_bytes(8) + example.ids.tobytes() + example.targets.tobytes())
        return digest.hexdigest()


def make_plan(
    resolved: ResolvedModel,
    examples: list[Example],
    path: Path,
    settings: TuneSettings,
    validation: Sequence[Example] = (),
) -> RunPlan:
    if resolved.config.get("is_encoder_decoder"):
        raise not_causal(resolved)
    if settings.quantization and is_quantized(resolved):
        raise UsageError("the model is stored quantised already, and trains as it is; leave out --qlora and --quant")
    max_length = _max_length(resolved, settings.max_length)
    tokenizer = load_tokenizer(resolved)
    chat = set_up_chat(resolved, tokenizer) if any(example.messages for example in (*examples, *validation)) else None
    limits: dict[str, Any] = {"max_length": max_length, "skip_bad": settings.skip_bad}
    tokenized = tokenize(examples, tokenizer, chat, path=path, **limits)
    _warn_beyond_training_length(resolved, tokenized.examples)
    training, held_out = _split(tokenized.examples, settings.held_out, settings.seed)
    if settings.validation is not None:
        held_out = tokenize(validation, tokenizer, chat, path=Path(settings.validation), **limits).examples
        if shared := len(set(examples) & set(validation)):
            logger.warning("%d of the validation examples are trained on too, so their loss will look too good", shared)
    steps_per_epoch = math.ceil(len(training) / settings.batch_size)
    return RunPlan(
        tokenizer=tokenizer,
        chat=chat,
        training=training,
        held_out=held_out,
        first=tokenized.examples[0],
        folder=resolved.folder,
        cut=tokenized.cut,
        dropped=tokenized.dropped,
        max_length=max_length,
        steps=settings.max_steps or math.ceil(settings.epochs * steps_per_epoch),
    )


def not_causal(resolved: ResolvedModel) -> UsageError:
    return UsageError(
        f"`lmkin tune` trains causal language models, and this {resolved.config.get('model_type')} model is not one. "
        "lmkin.build_lora_model prepares it for a training loop of your own."
    )


def _max_length(resolved: ResolvedModel, asked: int | None) -> int:
    context = resolved.context_length
    if asked and context and asked > context:
        raise UsageError(f"--max-length {asked} is more than the model's {context} positions")
    return asked or min(context or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)


def _warn_beyond_training_length(resolved: ResolvedModel, examples: list[TokenizedExample]) -> None:
    rotaries = resolved.architecture.rotaries if resolved.architecture else ()
    length = min(filter(None, (rotary.ntk_length or rotary.logn_length for rotary in rotaries)), default=None)
    if length and (count := sum(len(example.ids) > length for example in examples)):
        logger.warning(
            "%d examples are longer than %d tokens. Beyond that, this model rescales its attention when it generates "
            "but not when it trains, so it may not repeat what it learns there. Consider --max-length %d.",
            *(count, length, length),
        )


def _split(
    examples: list[TokenizedExample], share: float, seed: int
) -> tuple[list[TokenizedExample], list[TokenizedExample]]:
    """The sequences of one conversation stay together."""
    sources = list(dict.fromkeys(example.source for example in examples))
    count = max(round(share * len(sources)), 1) if share else 0
    if count >= len(sources):
        raise UsageError(f"--held-out {share} leaves none of the {len(sources)} examples to train on")
    chosen = {sources[index] for index in np.random.default_rng(seed).permutation(len(sources))[:count]}
    return [one for one in examples if one.source not in chosen], [one for one in examples if one.source in chosen]
