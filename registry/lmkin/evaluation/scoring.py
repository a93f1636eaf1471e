"""Adding up how well a model predicts sequences, and how far it is from a reference."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import numpy as np

from lmkin.data.windows import UNTRAINED
from lmkin.engine.step import Feed
from lmkin.errors import CheckpointError, UsageError
from lmkin.evaluation.replies import ReplyJudge
from lmkin.evaluation.sequences import Sequence, batches
from lmkin.generation.model import TextModel
from lmkin.progress import progress_bar

_LOGITS_AT_ONCE = 2**18
_PIECE = 2048
_LARGEST_EXPONENT = 700


class Evaluation(TypedDict):
    """`loss` and `kl` are means over the measured tokens, in nats. The others with a fraction are shares of 1."""

    tokens: int
    perplexity: float
    loss: float
    replies: NotRequired[int]
    exact_match: NotRequired[float]
    too_long: NotRequired[int]
    reference_perplexity: NotRequired[float]
    kl: NotRequired[float]
    top1_agreement: NotRequired[float]


class Predictor:
    """A `Predict` that takes one step of a model, on fresh caches."""

    def __init__(self, model: TextModel, name: str) -> None:
        self._model, self.name = model, name

    def __call__(self, asked: list[tuple[list[int], int]]) -> list[np.ndarray]:
        model, backend = self._model, self._model.backend
        _check_token(max(max(ids) for ids, _ in asked), model.vocabulary, self.name)
        # Positions turn as in one prompt. A network without a description may read a prompt in both directions.
        is_prompt = backend.architecture is not None
        feeds = [
            Feed(backend.new_cache(model.cache_dtype), ids, count, model.adapter, len(ids) if is_prompt else 0)
            for ids, count in asked
        ]
        return backend.step(feeds)

    def in_pieces(self, ids: list[int], count: int) -> Iterator[np.ndarray]:
        """The same for one long sequence, all of whose logits might not fit in memory."""
        model, first = self._model, len(ids) - count
        backend: Any = model.backend
        if model.module is not None and len(ids) > backend.steady_length:
            yield from np.split(self([(ids, count)])[0], range(_PIECE, count, _PIECE))
            return
        _check_token(max(ids), model.vocabulary, self.name)
        cache = backend.new_cache(model.cache_dtype)
        for end in range(first + _PIECE, len(ids) + _PIECE, _PIECE):
            wanted = len(ids[end - _PIECE : end])
            yield backend.step([Feed(cache, ids[cache.length : end], wanted, model.adapter, len(ids))])[0]


@dataclass
class _Sums:
    tokens: int = 0
    loss: float = 0.0
    reference_loss: float = 0.0
    divergence: float = 0.0
    agreements: int = 0
    replies: int = 0
    matches: int = 0


def score(
    sequences: Iterable[Sequence], model: Predictor, reference: Predictor | None, judge: ReplyJudge | None
) -> Evaluation:
    sums = _Sums()
    with progress_bar("Evaluating", unit=" tokens") as bar:
        for batch in batches(sequences):
            _add_batch(sums, batch, model, reference, judge)
            bar.update(sums.tokens - bar.n)
    if not sums.tokens:
        raise UsageError("The text is a single token, so there is nothing to predict.")
    loss = sums.loss / sums.tokens
    result = Evaluation(tokens=sums.tokens, perplexity=_perplexity(loss), loss=loss)
    if sums.replies:
        result.update({"replies": sums.replies, "exact_match": sums.matches / sums.replies})
    if reference:
        result["reference_perplexity"] = _perplexity(sums.reference_loss / sums.tokens)
        result["kl"] = max(sums.divergence / sums.tokens, 0.0)
        result["top1_agreement"] = sums.agreements / sums.tokens
    return result


def _add_batch(
    sums: _Sums, batch: list[Sequence], model: Predictor, reference: Predictor | None, judge: ReplyJudge | None
) -> None:
    measured = [np.flatnonzero(one.targets != UNTRAINED) for one in batch]
    asked = [(one.ids.tolist(), len(one.ids) - int(places[0])) for one, places in zip(batch, measured, strict=True)]

    def pieces(predictor: Predictor) -> list[Iterable[np.ndarray]]:
        if asked[0][1] > _PIECE:  # Such a sequence is alone in its batch.
            return [predictor.in_pieces(*asked[0])]
        return [[logits] for logits in predictor(asked)]

    ours, theirs = pieces(model), pieces(reference) if reference else [itertools.repeat(np.empty(0))] * len(batch)
    for row, (sequence, all_places) in enumerate(zip(batch, measured, strict=True)):
        predicted = np.full_like(sequence.targets, UNTRAINED)
        for first, logits, expected in zip(
            itertools.count(all_places[0], _PIECE), ours[row], theirs[row], strict=False
        ):
            within = all_places[(first <= all_places) & (all_places < first + _PIECE)]
            at_once = max(1, _LOGITS_AT_ONCE // logits.shape[1])
            for start in range(0, len(within), at_once):
                places = within[start : start + at_once]
                rows, targets = places - first, sequence.targets[places]
                found = _log_softmax(logits[rows])
                predicted[places] = top = found.argmax(1)
                sums.tokens += len(places)
                sums.loss += _summed_loss(found, targets, model.name)
                if reference:
                    wanted = _log_softmax(expected[rows])
                    sums.reference_loss += _summed_loss(wanted, targets, reference.name)
                    sums.divergence += _summed_divergence(wanted, found)
                    sums.agreements += int((wanted.argmax(1) == top).sum())
        if judge and sequence.has_replies:
            verdicts = judge.verdicts(sequence, predicted)
            sums.replies, sums.matches = sums.replies + len(verdicts), sums.matches + sum(verdicts)


def _check_token(largest: int, count: int, name: str) -> None:
    if largest >= count:
        raise UsageError(f"The data has the token {largest}, but {name} has only {count} tokens.")


@np.errstate(invalid="ignore")  # Damaged logits are reported from the loss.
def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def _summed_loss(log_probabilities: np.ndarray, targets: np.ndarray, name: str) -> float:
    _check_token(int(targets.max()), log_probabilities.shape[1], name)
    total = -float(log_probabilities[np.arange(len(targets)), targets].sum())
    if not math.isfinite(total):
        raise CheckpointError(
            f"{name} gives NaN or infinite logits. Its weights are damaged, or it needs --dtype float32."
        )
    return total


@np.errstate(invalid="ignore")  # A token that the reference rules out adds nothing.
def _summed_divergence(wanted: np.ndarray, found: np.ndarray) -> float:
    """Over the tokens that both have: one vocabulary may be padded further than the other."""
    if (shared := min(wanted.shape[1], found.shape[1])) < wanted.shape[1]:
        wanted = _log_softmax(wanted[:, :shared])
    return float(np.nansum((wanted - found[:, :shared]) * np.exp(wanted)))


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_EXPONENT))
