"""`load_calibrated`: quantise a model plainly, then round it again by what it does to text."""

import gc
import logging
from typing import Any

import torch
from transformers import PreTrainedModel

from lmkin.calibration.progress import Progress
from lmkin.calibration.survey import survey
from lmkin.calibration.sweep import Sources, Sweep
from lmkin.calibration.text import calibration_ids
from lmkin.calibration.tied_head import calibrate_head, narrow_head, plan_trade
from lmkin.data.corpus import Corpus
from lmkin.data.tokens import opening_ids
from lmkin.errors import UsageError
from lmkin.host.resolve import ResolvedModel
from lmkin.loading.low_bit import load_quantized
from lmkin.modeling.lowbit.experts import LowBitExperts
from lmkin.modeling.lowbit.matrix import PackedMatrix
from lmkin.modeling.lowbit.weight import content_of
from lmkin.text.loading import load_tokenizer
from lmkin.weights.block_formats import BlockFormat
from lmkin.weights.folder import is_low_bit

logger = logging.getLogger(__name__)

_LENGTH = 256
_MOST_TOKENS = 2**14
_TOKENS_PER_INPUT = 16
_FEWEST_SEQUENCES = 8
_HEAD_SEQUENCES = 16
_ACTIVATION_BYTES = 7 * 2**28


@torch.no_grad()
def load_calibrated(
    resolved: ResolvedModel, low_bit: BlockFormat | None, corpus: Corpus | None = None, **options: Any
) -> PreTrainedModel:
    """As `load_quantized`, whose options it takes. With no `corpus` the model writes its own text."""
    if is_low_bit(resolved):
        raise UsageError(
            f"{resolved.gguf or resolved.folder} is already low-bit, and calibration needs the float weights. "
            "Calibrate the model that it was made from."
        )
    if resolved.config.get("is_encoder_decoder"):
        raise _not_causal("has an encoder and a decoder")

    def load(layer_forms: dict[str, BlockFormat] | None = None) -> tuple[Any, Sources]:
        sources: Sources = {}
        made = load_quantized(resolved, low_bit, on_packed=sources.__setitem__, layer_forms=layer_forms, **options)
        return made, sources

    model, sources = load()
    if not model.can_generate() or model.main_input_name != "input_ids" or model.get_output_embeddings() is None:
        raise _not_causal(f"is a {type(model).__name__}")
    if not (layers := _layers_to_round(model, sources)):
        logger.warning("No layer of this model is rounded, so there is nothing to calibrate.")
        return model
    tokenizer = load_tokenizer(resolved)
    surveyed = survey(model, opening_ids(tokenizer))
    count, length = _text_size(model, layers, surveyed.dtype, resolved.context_length)
    ids = calibration_ids(model, resolved, tokenizer, corpus, count, length)

    if (head := _tied_head(model, sources)) is not None:
        logger.info("Calibrating the head.")
        inputs = Sweep(sources, set(), surveyed, lambda _: None).run(model, ids[:: max(1, count // _HEAD_SEQUENCES)])
        trade = plan_trade(model, resolved.architecture, head, layers)
        if trade and (narrow := narrow_head(sources[head], inputs, trade)):
            logger.info("The embedding takes 5 bits, and the bytes that it saves go to %d layers.", len(trade.forms))
            assert resolved.architecture is not None
            del model, sources, layers, surveyed, head
            gc.collect()  # So that the two models are never in memory together.
            model, sources = load({**trade.forms, resolved.architecture.names.head: narrow.form})
            layers, surveyed = _layers_to_round(model, sources), survey(model, opening_ids(tokenizer))
            for run in narrow.runs():
                model.get_output_embeddings().matrix.write(run, narrow.blocks(run))
            del narrow
        else:
            calibrate_head(head, sources[head], inputs)
        del inputs
    with Progress("Calibrating", sum(matrix.rows * matrix.columns for matrix in layers)) as progress:
        Sweep(sources, layers, surveyed, progress.advance).run(model, ids)
    return model


def _not_causal(what: str) -> UsageError:
    return UsageError(f"Only causal language models can be calibrated, and this one {what}. Leave calibration out.")


def _layers_to_round(model: Any, sources: Sources) -> set[PackedMatrix]:
    """Blocks that the checkpoint gives exactly cannot be bettered."""
    embedding = content_of(model.get_input_embeddings().weight)
    return {
        matrix
        for matrix, rows in sources.items()
        if matrix is not embedding and rows.exact_blocks(matrix.form, slice(0, 1)) is None
    }


def _tied_head(model: Any, sources: Sources) -> PackedMatrix | None:
    head = content_of(model.get_output_embeddings().weight)
    return head if head in sources and head is content_of(model.get_input_embeddings().weight) else None


def _text_size(model: Any, matrices: set[PackedMatrix], dtype: torch.dtype, context: int | None) -> tuple[int, int]:
    """How many sequences, and how long: as many as help, and as fit in memory while the widest block runs."""
    length = min(_LENGTH, context or _LENGTH)
    hidden, widest = model.get_input_embeddings().weight.shape[1], max(matrix.columns for matrix in matrices)
    # Both halves of the batch hold three tensors of a gated MLP's width, and several of the residual stream's.
    per_token = 2 * dtype.itemsize * (3 * max(widest, 2 * hidden) + 5 * hidden)
    experts = max((one.num_experts for one in model.modules() if isinstance(one, LowBitExperts)), default=1)
    tokens = min(_MOST_TOKENS, _TOKENS_PER_INPUT * widest * experts, _ACTIVATION_BYTES // per_token)
    return max(tokens // length, _FEWEST_SEQUENCES), length
