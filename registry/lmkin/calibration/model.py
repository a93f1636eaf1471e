"""`load_calibrated`: choose each matrix's type and blocks by what it does to text. docs/low-bit.md has the method."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from lmkin.calibration import sampling
from lmkin.calibration.budget import Budget, SizeLimit, retype
from lmkin.calibration.choice import Choice, Emphasis
from lmkin.calibration.fidelity import Fidelity
from lmkin.calibration.journal import Journal
from lmkin.calibration.losses import Probe
from lmkin.calibration.progress import Progress
from lmkin.calibration.row_feedback import queries_and_keys
from lmkin.calibration.sources import standing_in
from lmkin.calibration.sweep import Sweep
from lmkin.calibration.text import given_rows
from lmkin.calibration.work import Work
from lmkin.data.corpus import Corpus
from lmkin.data.tokens import opening_ids
from lmkin.errors import LmkinError, UsageError
from lmkin.generation.opening import load_models
from lmkin.generation.plan import make_plan
from lmkin.host.resolve import ResolvedModel
from lmkin.loading.low_bit import load_quantized
from lmkin.modeling.lowbit.conversion import Source
from lmkin.modeling.lowbit.weight import content_of
from lmkin.text.loading import load_tokenizer
from lmkin.weights import mxfp4
from lmkin.weights.block_formats import DEFAULT_MIX, FORMATS, BlockFormat
from lmkin.weights.folder import is_low_bit, open_weights

logger = logging.getLogger(__name__)

# A model with more weights writes its text in 4 bits and not in 5, to save memory.
_LARGEST_IN_FIVE_BITS = 2**31
_LOGITS_AT_ONCE = 2**26


class CannotCalibrate(UsageError):
    """The model is of a kind that can only be rounded plainly."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} Leave calibration and --size out.")
        self.cause = cause


class Calibrated(NamedTuple):
    model: PreTrainedModel
    fidelity: Fidelity


@torch.inference_mode(False)
@torch.no_grad()
def load_calibrated(
    resolved: ResolvedModel,
    low_bit: BlockFormat | None,
    corpus: Corpus | None = None,
    *,
    limit: SizeLimit | None = None,
    journal: Journal | None = None,
    **options: Any,
) -> Calibrated:
    """As `load_quantized`, whose options it takes. With no `corpus` the model writes its own text."""
    if is_low_bit(resolved) and not mxfp4.is_original(open_weights(resolved)):
        raise UsageError(
            f"{resolved.gguf or resolved.folder} is already low-bit, and calibration needs the float weights. "
            "Use the model that it was made from."
        )
    if resolved.config.get("is_encoder_decoder"):
        raise _not_causal("has an encoder and a decoder")
    sources: list[Source] = []
    model: Any = load_quantized(resolved, low_bit or DEFAULT_MIX, unfilled=sources, **options)
    if not model.can_generate() or model.main_input_name != "input_ids" or model.get_output_embeddings() is None:
        raise _not_causal(f"is a {type(model).__name__}")
    if not sources:
        raise CannotCalibrate("No layer of this model is rounded, so there is nothing to calibrate.")
    budget = Budget(model, sources, low_bit, limit, resolved.architecture)
    try:
        tokenizer = load_tokenizer(resolved)
    except LmkinError as error:
        raise CannotCalibrate(f"Calibration needs the model's tokenizer. {error}") from None
    fidelity = _Calibration(model, sources, resolved, tokenizer, journal or Journal()).run(budget, corpus)
    return Calibrated(model, fidelity)


def _not_causal(what: str) -> CannotCalibrate:
    return CannotCalibrate(f"Only causal language models can be calibrated, and this one {what}.")


class _Calibration:
    def __init__(self, model: Any, sources: list[Source], resolved: ResolvedModel, tokenizer: Any, journal: Journal):
        self._model, self._sources, self._resolved, self._tokenizer = model, sources, resolved, tokenizer
        self._journal, head = journal, content_of(model.get_output_embeddings().weight)
        self._head = next((source for source in sources if source.matrix is head), None)
        self._work = Work.plan(model, sources, opening_ids(tokenizer), resolved.context_length)

    def run(self, budget: Budget, corpus: Corpus | None) -> Fidelity:
        work, journal = self._work, self._journal
        count, per_token = work.count + work.held_out, work.per_token
        ids, choice = journal.array("text"), Choice.kept(journal, self._sources)
        rows = self._given(corpus, count) if ids is None else ids.tolist()
        rounding = {source: work.rounding(source, journal.has(str(source.number))) for source in self._sources}
        total = sum(rounding.values()) + (count - len(rows) + 2 * work.held_out) * work.length * per_token
        if choice is None:
            total += 2.5 * work.probed * work.length * per_token
            total += budget.has_choice * sum(map(work.measuring, self._sources))
        if ids is not None:
            logger.info("Going on from where an earlier run stopped.")

        with Progress(total) as progress:
            if len(rows) < count:
                progress.begin("Writing calibration text")
                rows += self._written(count - len(rows), lambda tokens: progress.advance(tokens * per_token))
            journal.keep_array("text", np.array(rows))
            used, held_out = torch.tensor(rows).split([work.count, work.held_out])
            chosen, emphases = choice or self._choose(budget, used[: work.probed], progress)
            budget.give(chosen)
            progress.begin(f"Calibrating on {used.numel():,} tokens")
            sweep = Sweep(emphases, used, journal, lambda source: progress.advance(rounding[source]))
            sweep.run(self._model, self._head)
            return self._compare(held_out)

    def _given(self, corpus: Corpus | None, count: int) -> list[list[int]]:
        rows = given_rows(corpus, self._resolved, self._tokenizer, count, self._work.length) if corpus else []
        if corpus and len(rows) < count:
            logger.info("%s fills %d of the %d sequences; the model writes the rest.", corpus.path, len(rows), count)
        return rows

    def _written(self, count: int, advance: Callable[[int], object]) -> list[list[int]]:
        length, weights = self._work.length, sum(one.matrix.rows * one.matrix.columns for one in self._sources)
        draft = FORMATS["sym_int5" if weights <= _LARGEST_IN_FIVE_BITS else "sym_int4"]
        texts = sampling.texts_to_write(self._model, self._tokenizer, count, length)
        if (plan := make_plan(self._resolved, low_bit=draft.name)).on_engine:
            sampling.write_on_engine(load_models(plan, [self._tokenizer])[0].backend, texts, length, advance)
        else:
            forms = {source: source.matrix.form for source in self._sources}
            retype(dict.fromkeys(forms, draft))
            for source in forms:
                source.fill()
            sampling.write_through_generate(self._model, texts, length, advance)
            retype(forms)
        return [[*text.prompt, *text.tokens] for text in texts]

    def _choose(self, budget: Budget, ids: Tensor, progress: Progress) -> Choice:
        losses, emphases = self._measure(budget, ids, progress)
        chosen = budget.spend(losses) if losses else dict.fromkeys(budget.options, 0)
        choice = Choice(chosen, dict(zip(self._sources, emphases, strict=True)))
        choice.keep(self._journal)
        return choice

    def _measure(
        self, budget: Budget, ids: Tensor, progress: Progress
    ) -> tuple[dict[str, list[float]], list[Emphasis]]:
        progress.begin("Measuring what each tensor loses")
        work, losses = self._work, {}
        probe = Probe(self._model, work.traffic, queries_and_keys(self._resolved.architecture), work.count / len(ids))
        probe.run(ids, lambda tokens: progress.advance(2.5 * tokens * work.per_token))
        if budget.has_choice:
            losses = probe.losses(budget.options, lambda group: progress.advance(sum(map(work.measuring, group))))
        return losses, [probe.emphasis(source) for source in self._sources]

    def _compare(self, ids: Tensor) -> Fidelity:
        def log_chances(batch: Tensor) -> Tensor:
            return self._model(input_ids=batch, use_cache=False).logits.float().log_softmax(-1)

        divergence = agreements = 0.0
        for batch in ids.split(max(1, _LOGITS_AT_ONCE // (ids.shape[1] * len(self._tokenizer)))):
            with standing_in(self._sources):
                wanted = log_chances(batch)
            found = log_chances(batch)
            agreements += float((wanted.argmax(-1) == found.argmax(-1)).sum())
            divergence += float(torch.sub(wanted, found, out=found).mul_(wanted.exp_()).nansum())
        return Fidelity(max(0.0, divergence / ids.numel()), agreements / ids.numel(), ids.numel())
