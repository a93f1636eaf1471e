"""All of a run that can be known without the weights."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lmkin.data.chat_setup import ChatSetup, declare_reasoning, set_up_chat
from lmkin.data.examples import Example
from lmkin.data.tokens import UNLIMITED, TokenizedExample, tokenize
from lmkin.errors import UsageError
from lmkin.host.resolve import ResolvedModel
from lmkin.text.loading import load_tokenizer
from lmkin.tuning.run_folder import FORMAT_VERSION
from lmkin.tuning.settings import TuneSettings
from lmkin.weights.folder import is_quantized

logger = logging.getLogger(__name__)

DEFAULT_WINDOW = 4096
"""Of plain text. A longer one would cost memory, and train no more tokens."""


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
    run_version: int = FORMAT_VERSION,
) -> RunPlan:
    """A run that an earlier release began goes on with the sequences that it began with."""
    if resolved.config.get("is_encoder_decoder"):
        raise not_causal(resolved)
    if settings.quantization and is_quantized(resolved):
        raise UsageError("the model is stored quantised already, and trains as it is; leave out --qlora and --quant")
    limits = _limits(resolved, settings, run_version)
    tokenizer = load_tokenizer(resolved)
    chat = set_up_chat(resolved, tokenizer) if any(example.messages for example in (*examples, *validation)) else None
    if chat and run_version != 1:
        declare_reasoning(examples, tokenizer)
    tokenized = tokenize(examples, tokenizer, chat, path=path, **limits)
    _warn_beyond_training_length(resolved, tokenized.examples)
    copies = range(len(examples)) if run_version == 1 else _first_copies(examples)
    training, held_out = _split(tokenized.examples, copies, settings.held_out, settings.seed)
    if settings.validation is not None:
        unseen = validation if run_version == 1 else _unseen(validation, examples, settings.validation)
        held_out = tokenize(unseen, tokenizer, chat, path=Path(settings.validation), **limits).examples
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
        max_length=limits["max_length"],
        steps=settings.max_steps or math.ceil(settings.epochs * steps_per_epoch),
    )


def not_causal(resolved: ResolvedModel) -> UsageError:
    return UsageError(
        f"`lmkin tune` trains causal language models, and this {resolved.config.get('model_type')} model is not one. "
        "lmkin.build_lora_model prepares it for a training loop of your own."
    )


def _limits(resolved: ResolvedModel, settings: TuneSettings, run_version: int) -> dict[str, Any]:
    """The keywords of `tokenize`. Only `--max-length` allows a conversation to be cut."""
    asked, context = settings.max_length, resolved.context_length
    if asked and context and asked > context:
        raise UsageError(f"--max-length {asked} is more than the model's {context} positions")
    window = asked or min(context or DEFAULT_WINDOW, DEFAULT_WINDOW)
    if run_version == 1:
        return {"max_length": window, "skip_bad": settings.skip_bad, "as_first_version": True}
    too_long = f"longer than the model's {context} tokens. Shorten it, or have it cut with --max-length {context}"
    return {
        "max_length": asked or context or UNLIMITED,
        "window": asked or min(window, _unscaled_length(resolved) or window),
        "refusal": None if asked else too_long,
        "skip_bad": settings.skip_bad,
    }


def _unscaled_length(resolved: ResolvedModel) -> int | None:
    rotaries = resolved.architecture.rotaries if resolved.architecture else ()
    return min(filter(None, (rotary.ntk_length or rotary.logn_length for rotary in rotaries)), default=None)


def _warn_beyond_training_length(resolved: ResolvedModel, examples: list[TokenizedExample]) -> None:
    length = _unscaled_length(resolved)
    if length and (count := sum(len(example.ids) > length for example in examples)):
        logger.warning(
            "%d examples are longer than %d tokens. Beyond that, this model rescales its attention when it generates "
            "but not when it trains, so it may not repeat what it learns there. Consider --max-length %d.",
            *(count, length, length),
        )


def _first_copies(examples: Sequence[Example]) -> list[int]:
    """For each example, the index of the first that equals it."""
    first: dict[Example, int] = {}
    return [first.setdefault(example, index) for index, example in enumerate(examples)]


def _unseen(validation: Sequence[Example], trained: Sequence[Example], name: object) -> list[Example]:
    """The loss on an example that is trained on would look too good."""
    seen = set(trained)
    if not (unseen := [example for example in validation if example not in seen]):
        raise UsageError(f"every example in {name} is trained on too. Give others, or set some aside with --held-out")
    if shared := len(validation) - len(unseen):
        logger.info("%d of the validation examples are trained on too, so the loss is measured without them.", shared)
    return unseen


def _split(
    examples: list[TokenizedExample], copies: Sequence[int], share: float, seed: int
) -> tuple[list[TokenizedExample], list[TokenizedExample]]:
    """The sequences of one example stay together, and with those of its copies."""
    sources = list(dict.fromkeys(copies[example.source] for example in examples))
    count = max(round(share * len(sources)), 1) if share else 0
    if count >= len(sources):
        raise UsageError(f"--held-out {share} leaves none of the {len(sources)} different examples to train on")
    chosen = {sources[index] for index in np.random.default_rng(seed).permutation(len(sources))[:count]}
    held_out = [one for one in examples if copies[one.source] in chosen]
    return [one for one in examples if copies[one.source] not in chosen], held_out
