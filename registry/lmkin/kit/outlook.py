"""Which jobs work for a model whose files are here. Each answer comes from the checks that the job itself makes."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from lmkin.compat.transformers import quietly
from lmkin.errors import LmkinError, UsageError
from lmkin.evaluation.measuring import require_causal
from lmkin.export.gguf_file import GgufExport
from lmkin.export.model import open_model
from lmkin.generation.opening import load_tokenizers
from lmkin.generation.plan import make_plan
from lmkin.host.resolve import ResolvedModel
from lmkin.kit.jobs import Jobs, Verdict, jobs_for_config
from lmkin.merging.completeness import check_described_tensors
from lmkin.merging.peft.transformers_skeleton import candidate_classes, is_known, transformers_skeleton
from lmkin.modeling.build import Build, open_build
from lmkin.modeling.classes import require_text_model
from lmkin.text.encoding import encode_prompt, encode_text
from lmkin.text.loading import has_row, load_tokenizer
from lmkin.weights.folder import check_first_rounding, is_low_bit, open_weights


def jobs_for_folder(resolved: ResolvedModel, *, has_weights: bool = True) -> tuple[dict[str, Verdict], Jobs]:
    """The jobs that need no description, by name, and those that do. It reads headers and the tokenizer only.

    Weights that are still on a hub are taken to fit.
    """
    has_headers = has_weights and not (resolved.entry and resolved.entry.implements("load_weights"))

    @functools.cache
    def loads() -> None:
        if has_headers:
            build, weights = open_build(resolved)
            build.check_fit(weights)
        elif resolved.entry is None:
            Build(resolved)

    @functools.cache
    def writes() -> None:
        require_text_model(resolved)
        _check_rows(resolved, load_tokenizers(make_plan(resolved))[0] if has_weights else load_tokenizer(resolved))
        loads()

    def scores() -> None:
        require_causal(resolved)
        writes()

    def quantizes() -> None:
        if has_weights:
            check_first_rounding(resolved)
        loads()

    def merges() -> None:
        if has_weights:
            check_described_tensors(weights := open_weights(resolved))
            if is_known(weights.config) and not weights.is_paddle:
                for likeliest in islice(candidate_classes(weights.config, None, None), 1):
                    transformers_skeleton(weights, likeliest)

    with _silently():
        general = dict.fromkeys(("chat", "batch", "serve"), _verdict(writes))
        general |= dict.fromkeys(("tune", "eval"), _verdict(scores))
        general |= {"merge": _verdict(merges), "quantize": _verdict(quantizes)}
        if not has_weights:
            return general, jobs_for_config(resolved)
        gguf, stock = (_verdict(functools.partial(_exported_as, resolved, to)) for to in ("gguf", "transformers"))
        return general, Jobs(_fast_path(resolved), gguf, stock)


def _check_rows(resolved: ResolvedModel, tokenizer: Any) -> None:
    """A job refuses a text with a token that has no row. An added word may never come up, but these will."""
    ids = [*encode_text(tokenizer, "a"), tokenizer.backend_tokenizer.get_vocab_size(with_added_tokens=False) - 1]
    if tokenizer.chat_template:
        ids += encode_prompt(tokenizer, [{"role": "user", "content": "a"}])
    if not has_row(resolved, max(ids)):
        raise UsageError(
            f"The tokenizer gives ids up to {max(ids)}, for which the model's embedding has no row. Use the tokenizer "
            "that belongs to it, or call resize_token_embeddings before you save the model."
        )


def _fast_path(resolved: ResolvedModel) -> Verdict:
    try:
        plan = make_plan(resolved, low_bit=None if is_low_bit(resolved) else "sym_int4")
    except LmkinError as error:
        return Verdict(False, str(error))
    return Verdict(plan.on_engine, plan.reason)


def _exported_as(resolved: ResolvedModel, to: str) -> str:
    opened = open_model(resolved, to)
    if to == "gguf":
        GgufExport(opened, resolved.folder / "model.gguf", None, overwrite=False, allow_other_ids=False)
    return opened.target.name


def _verdict(check: Callable[[], str | None]) -> Verdict:
    try:
        return Verdict(True, check() or "")
    except LmkinError as error:
        return Verdict(False, str(error))


@contextmanager
def _silently() -> Iterator[None]:
    """The jobs' warnings are for whoever runs them."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with quietly():
            yield
    finally:
        logging.disable(previous)
