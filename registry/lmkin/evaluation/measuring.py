"""Loading the planned models, and scoring a corpus with them."""

from dataclasses import replace
from typing import Any

from lmkin.data.chat_setup import set_up_chat
from lmkin.data.corpus import Corpus, PlainText
from lmkin.data.tokens import UNLIMITED, Tokenizing
from lmkin.errors import UsageError
from lmkin.evaluation.replies import ReplyJudge
from lmkin.evaluation.scoring import Evaluation, Predictor, score
from lmkin.evaluation.sequences import example_sequences, text_sequences
from lmkin.generation.opening import load_models, load_tokenizers
from lmkin.generation.plan import Plan
from lmkin.host.resolve import ResolvedModel

DEFAULT_WINDOW = 2048
_LEAST_SHARED_VOCABULARY = 0.9


def measure(corpus: Corpus, plans: list[Plan], max_length: int | None) -> Evaluation:
    """`plans` are the model's, and the reference's if there is one."""
    for plan in plans:
        require_causal(plan.resolved)
    longest = _longest(max_length, [plan.resolved for plan in plans])
    window = max_length or min(DEFAULT_WINDOW, longest)
    tokenizer, *others = (load_tokenizers(plan)[0] for plan in plans)
    if others:
        _check_vocabularies(tokenizer, others[0], plans[1].resolved)
    measured = _predictor(plans[0], tokenizer)
    compared = _predictor(plans[1], others[0]) if others else None
    if isinstance(corpus, PlainText):
        return score(text_sequences(corpus, tokenizer, window), measured, compared, None)
    has_chats = any(example.messages for example in corpus.examples())
    chat = set_up_chat(plans[0].variants[0].described, tokenizer) if has_chats else None
    judge = ReplyJudge(measured, tokenizer, chat.all_stop_ids) if chat else None
    file = Tokenizing(tokenizer=tokenizer, chat=chat, path=corpus.path, max_length=longest, window=window)
    result = score(example_sequences(corpus, file), measured, compared, judge)
    if file.cut or file.dropped:
        result["too_long"] = file.cut + file.dropped
    return result


def require_causal(resolved: ResolvedModel) -> None:
    if resolved.config.get("is_encoder_decoder"):
        raise UsageError(f"{resolved.folder} has an encoder and a decoder, and this takes a causal language model.")


def _predictor(plan: Plan, tokenizer: Any) -> Predictor:
    (model,) = load_models(plan, [tokenizer])
    if not (plan.in_blocks or plan.dtype):  # A float model is the yardstick, which a 16-bit cache would blur.
        model = replace(model, cache_dtype="float32")
    return Predictor(model, str(plan.resolved.gguf or plan.resolved.folder))


def _longest(asked: int | None, models: list[ResolvedModel]) -> int:
    limits = [limit for model in models if (limit := model.context_length)]
    if asked and limits and asked > min(limits):
        raise UsageError(f"--max-length {asked} is more than the model's {min(limits)} positions.")
    return asked or min(limits, default=UNLIMITED)


def _check_vocabularies(tokenizer: Any, other: Any, compared: ResolvedModel) -> None:
    """One of the two may have gained tokens, or spell its spare ones in another way."""
    ours, theirs = tokenizer.get_vocab(), other.get_vocab()
    shared = ours.keys() & theirs.keys()
    is_alike = len(shared) >= _LEAST_SHARED_VOCABULARY * min(len(ours), len(theirs))
    if not is_alike or any(ours[token] != theirs[token] for token in shared):
        raise UsageError(
            f"{compared.folder} has another vocabulary, so its predictions cannot be compared token by token. "
            "Give the model that this one was made from, or leave --reference out."
        )
