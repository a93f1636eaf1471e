"""`evaluate`: check what can be checked cheaply, load the models, and measure."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkin.adapters.record import read_record, resolve_base
from lmkin.checkpoints.tensor_info import FLOAT_DTYPES, parse_dtype
from lmkin.data.corpus import Corpus, PlainText, open_corpus
from lmkin.errors import UsageError
from lmkin.host.resolve import Location, ResolvedModel, resolve
from lmkin.hubs import fetch_adapter
from lmkin.text.overlay import with_adapter
from lmkin.weights.block_formats import block_format

if TYPE_CHECKING:
    from lmkin.evaluation.scoring import Evaluation

DEFAULT_MAX_LENGTH = 2048
_LEAST_SHARED_VOCABULARY = 0.9


def evaluate(
    model: Location,
    data: Location,
    *,
    adapter: Location | None = None,
    low_bit: str | None = None,
    reference: Location | None = None,
    max_length: int | None = None,
    dtype: str | None = None,
    encoding: str | None = None,
    columns: str | Mapping[str, str] | None = None,
    model_dir: Location | None = None,
    hub: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Evaluation:
    """Measure how well `model` predicts `data`. Returns the dict that `lmkin eval --json` prints.

    Args:
        model: A registered name, a hub id, a folder or a GGUF file.
        data: Plain text, or any file of examples that `tune` reads. Of a conversation, only the replies count.
        adapter: An adapter to run on `model`.
        low_bit: Quantise `model` to this type as it is loaded.
        reference: A model with the same tokenizer to compare with. It gets neither `adapter` nor `low_bit`.
        max_length: The most tokens that the model sees at once. The default is 2048, or the model's limit if less.
        dtype: Of both models. The default is what is fast on the device.
        encoding, columns: Of `data`, as for `tune`.
        model_dir, hub, revision: Where `model` comes from, as for `get_model_tokenizer`.
    """
    if low_bit is not None:
        block_format(low_bit)
    parse_dtype(dtype, FLOAT_DTYPES)
    if max_length is not None and max_length < 2:
        raise UsageError(f"--max-length must be at least 2, not {max_length}.")
    corpus = open_corpus(data, encoding=encoding, columns=columns, splits=("test", "validation", "train"))
    folder = fetch_adapter(adapter, hub=hub) if adapter else None
    where: dict[str, Any] = {"hub": hub, "trust_remote_code": trust_remote_code, "ownerless_ids": False}
    record = read_record(folder) if folder else None
    resolved = resolve_base(model, record, model_dir=model_dir, revision=revision, **where)
    compared = None if reference is None else resolved if reference == model else resolve(reference, **where)
    return _measure(corpus, resolved, folder, low_bit, compared, max_length, dtype)


def _measure(
    corpus: Corpus,
    resolved: ResolvedModel,
    adapter: Path | None,
    low_bit: str | None,
    compared: ResolvedModel | None,
    max_length: int | None,
    dtype: str | None,
) -> Evaluation:
    from lmkin.data.chat_setup import set_up_chat
    from lmkin.evaluation.replies import ReplyJudge
    from lmkin.evaluation.scoring import Predictor, score
    from lmkin.evaluation.sequences import example_sequences, text_sequences
    from lmkin.loading.entry import load_for_inference
    from lmkin.text.loading import load_tokenizer

    described = with_adapter(resolved, adapter).as_model(resolved) if adapter else resolved
    everyone = [resolved, *([compared] if compared else [])]
    for one in everyone:
        if one.config.get("is_encoder_decoder"):
            raise UsageError(f"{one.folder} has an encoder and a decoder; only causal language models are evaluated.")
    length = _length(max_length, everyone)
    if compared:
        _check_vocabularies(load_tokenizer(described), load_tokenizer(compared), compared)
    network, tokenizer = load_for_inference(resolved, adapter=adapter, low_bit=low_bit, dtype=dtype)
    model = Predictor(network, str(resolved.folder))
    reference = Predictor(load_for_inference(compared, dtype=dtype)[0], str(compared.folder)) if compared else None
    if isinstance(corpus, PlainText):
        return score(text_sequences(corpus, tokenizer, length), model, reference, None)
    chat = set_up_chat(described, tokenizer) if any(example.messages for example in corpus.examples()) else None
    judge = ReplyJudge(model, tokenizer, chat.all_stop_ids) if chat else None
    return score(example_sequences(corpus, tokenizer, chat, length), model, reference, judge)


def _length(asked: int | None, models: list[ResolvedModel]) -> int:
    limits = [limit for model in models if (limit := model.context_length)]
    if asked and limits and asked > min(limits):
        raise UsageError(f"--max-length {asked} is more than the model's {min(limits)} positions.")
    return asked or min([DEFAULT_MAX_LENGTH, *limits])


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
