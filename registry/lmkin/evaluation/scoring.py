"""Adding up how well a model predicts sequences, and how far it is from a reference."""

import inspect
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from lmkin.data.tokens import UNTRAINED
from lmkin.errors import CheckpointError, UsageError
from lmkin.evaluation.replies import ReplyJudge
from lmkin.evaluation.sequences import Sequence, batches
from lmkin.progress import progress_bar

_LOGITS_AT_ONCE = 2**21
_LARGEST_EXPONENT = 700


class Evaluation(TypedDict):
    """`loss` and `kl` are means over the measured tokens, in nats. The others with a fraction are shares of 1."""

    tokens: int
    perplexity: float
    loss: float
    replies: NotRequired[int]
    exact_match: NotRequired[float]
    reference_perplexity: NotRequired[float]
    kl: NotRequired[float]
    top1_agreement: NotRequired[float]


class Predictor:
    """A model, asked for the logits of the last positions only."""

    def __init__(self, model: Any, name: str) -> None:
        self._model, self.name = model, name
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._takes_count = "logits_to_keep" in inspect.signature(inner.forward).parameters
        self._embedding = inner.get_input_embeddings()

    def __call__(self, ids: Tensor, count: int) -> Tensor:
        if (largest := int(ids.max())) >= (rows := self._embedding.weight.shape[0]):
            raise UsageError(f"The data has the token {largest}, but {self.name} has only {rows} tokens.")
        ids = ids.to(self._model.device)
        options = {"logits_to_keep": count} if self._takes_count else {}
        # Padding comes last, where no token that is measured can see it.
        output = self._model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **options)
        return output.logits[:, -count:]


@dataclass
class _Sums:
    tokens: int = 0
    loss: float = 0.0
    reference_loss: float = 0.0
    divergence: float = 0.0
    agreements: int = 0
    replies: int = 0
    matches: int = 0


@torch.no_grad()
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
    length = max(len(one.ids) for one in batch)
    ids = torch.tensor(np.stack([np.pad(one.ids, (0, length - len(one.ids)), "edge") for one in batch])).long()
    first = min(int(np.argmax(one.targets != UNTRAINED)) for one in batch)
    logits = model(ids, length - first)
    expected = reference(ids, length - first) if reference else None
    for row, sequence in enumerate(batch):
        targets, predicted = torch.tensor(sequence.targets[first:]).long(), np.full_like(sequence.targets, UNTRAINED)
        for places in (targets != UNTRAINED).nonzero()[:, 0].split(max(1, _LOGITS_AT_ONCE // logits.shape[2])):
            found = logits[row, places].float().log_softmax(1)
            top = found.max(1).indices
            predicted[first + places.numpy()] = top.numpy(force=True)
            sums.tokens += len(places)
            sums.loss += _summed_loss(found, targets[places], model)
            if reference and expected is not None:
                wanted = expected[row, places].to(found.device).float().log_softmax(1)
                sums.reference_loss += _summed_loss(wanted, targets[places], reference)
                sums.divergence += _summed_divergence(wanted, found)
                sums.agreements += int((wanted.max(1).indices == top).sum())
        if judge and sequence.has_replies:
            verdicts = judge.verdicts(sequence, predicted)
            sums.replies, sums.matches = sums.replies + len(verdicts), sums.matches + sum(verdicts)


def _summed_loss(log_probabilities: Tensor, targets: Tensor, model: Predictor) -> float:
    if (largest := int(targets.max())) >= (count := log_probabilities.shape[1]):
        raise UsageError(f"The data has the token {largest}, but {model.name} has only {count} tokens.")
    total = -float(log_probabilities.gather(1, targets[:, None].to(log_probabilities.device)).sum())
    if not math.isfinite(total):
        raise CheckpointError(
            f"{model.name} gives NaN or infinite logits. Its weights are damaged, or it needs --dtype float32."
        )
    return total


def _summed_divergence(wanted: Tensor, found: Tensor) -> float:
    """Over the tokens that both have: one vocabulary may be padded further than the other."""
    if (shared := min(wanted.shape[1], found.shape[1])) < wanted.shape[1]:
        wanted = wanted[:, :shared].log_softmax(1)
    return float((wanted - found[:, :shared]).mul_(wanted.exp()).nansum())


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, _LARGEST_EXPONENT))
