"""What must hold for any model that a plugin offers. Each check raises `AssertionError` with what it saw."""

import tempfile
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lmkin.compat.bitsandbytes import import_bitsandbytes
from lmkin.errors import UsageError
from lmkin.host import dispatch
from lmkin.host.resolve import ResolvedModel, resolve
from lmkin.kit.reference import Reference
from lmkin.loading.model import load_model
from lmkin.merging import merge_adapter
from lmkin.modeling.description_check import why_untrusted
from lmkin.progress import transformers_bars
from lmkin.text.encoding import encode_conversation, samples_of
from lmkin.text.learning import learn_calls, learn_replies
from lmkin.text.loading import fits_rows, load_tokenizer
from lmkin.weights.folder import is_low_bit

_TEXTS = (
    "Hello, world.",
    "Many people wrote 1234 lines.\nThen two more.",
    "你好，世界。",
    "if x:\n    y = 1",
    "Nice 😀",
)
_PROMPT_LENGTH, _NEW_TOKENS = 12, 4
# As shares of the logits' size. Float32 differs by about 1e-6 between orders of summation.
_EXACT, _EIGHT_BITS = 1e-4, 0.1


class NotApplicable(Exception):
    """A check that does not apply to this model, and why."""


class Subject:
    """A model under test, loaded in float32 so that differences mean something."""

    def __init__(self, resolved: ResolvedModel) -> None:
        self.resolved = resolved

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self.resolved)

    @cached_property
    def model(self) -> PreTrainedModel:
        return self.load(self.resolved)

    @cached_property
    def ids(self) -> torch.Tensor:
        return torch.tensor([self.tokenizer.encode(" ".join(_TEXTS), truncation=True, max_length=_PROMPT_LENGTH)])

    @cached_property
    def logits(self) -> torch.Tensor:
        return _logits(self.model, self.ids)

    @property
    def tolerance(self) -> float:
        """Quantised layers round their inputs, which turns the last bit of a float into a whole step."""
        config = self.resolved.config
        return _EIGHT_BITS if is_low_bit(self.resolved) or config.get("quantization_config") else _EXACT

    def load(self, resolved: ResolvedModel) -> PreTrainedModel:
        return load_model(resolved, torch.float32, device_map=None).eval()

    def release(self) -> PreTrainedModel:
        """Hand the model over, so that no more than one is in memory."""
        model, _ = self.model, self.logits
        del self.model
        return model

    def require_float(self) -> None:
        if self.tolerance != _EXACT:
            raise NotApplicable("the folder is already quantised")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def _logits(model: Any, ids: torch.Tensor, **inputs: Any) -> torch.Tensor:
    with torch.no_grad():
        logits: torch.Tensor = model(input_ids=ids, **inputs).logits
    return logits.float()


def _distance(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((found - wanted).norm() / wanted.norm())


def _require_close(found: torch.Tensor, wanted: torch.Tensor, tolerance: float, what: str) -> None:
    _require(found.shape == wanted.shape, f"{what}: the logits are {list(found.shape)}, not {list(wanted.shape)}")
    distance = _distance(found, wanted)
    _require(distance <= tolerance, f"{what}: the logits differ by {distance:.2g} of their size, over {tolerance:g}")


def _step_logits(model: Any, ids: torch.Tensor, mask: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """What `generate` chose, and the logits that it chose by."""
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids) if mask is None else mask,
        min_new_tokens=_NEW_TOKENS,
        max_new_tokens=_NEW_TOKENS,
        do_sample=False,
        num_beams=1,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences, torch.stack(output.logits, dim=1).float()


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="lmkin-check-") as folder:
        yield Path(folder)


def hooks(subject: Subject) -> None:
    """The hooks answer, and agree with each other and with the family's class."""
    resolved, entry = subject.resolved, subject.resolved.entry
    if entry is None:
        raise NotApplicable("no plugin claims this model")
    entry.sources()
    if entry.implements("identify_model"):
        try:
            found = dispatch.identify(resolved.config, resolved.folder)
        except UsageError:
            found = entry  # It is right to ask for the name when the files cannot tell.
        _require(found and found.plugin is entry.plugin, "identify_model() does not recognise the plugin's own folder")
    if architecture := resolved.architecture:
        modules = dict(subject.model.named_modules())
        absent = [
            path
            for path, layer in architecture.layers()
            if not (layer.in_mixture or layer.bare) and path not in modules
        ]
        _require(not absent, f"describe_decoder() names modules that the model lacks: {', '.join(absent[:8])}")
    _require_true_description(resolved)
    if resolved.chat_format:
        unknown = [token for token in resolved.chat_format.stop_tokens if token not in subject.tokenizer.get_vocab()]
        _require(not unknown, f"chat_format() has stop tokens that are not in the vocabulary: {unknown}")
        if (calls := resolved.chat_format.tool_calls) and subject.tokenizer.chat_template:
            samples = samples_of(subject.tokenizer, with_tools=True)
            refusal = learn_calls(samples, learn_replies(samples), calls, guess=False).refusal
            _require(not refusal, f"chat_format() states calls that fail the round trip. {refusal}")


def _require_true_description(resolved: ResolvedModel) -> None:
    doubt = resolved.architecture and why_untrusted(resolved)
    _require(not doubt, str(doubt))


def weights(subject: Subject) -> None:
    """Loading twice gives the same finite logits, so no weight is random."""
    _require(subject.logits.isfinite().all(), "the logits hold NaN or infinity")
    subject.release()
    _require_close(_logits(subject.model, subject.ids), subject.logits, _EXACT, "a second load")


def lora_targets(subject: Subject) -> None:
    """Each LoRA target names a module."""
    targets = subject.resolved.lora_targets()
    if not targets:
        raise NotApplicable("the plugin names none, so all linear layers are used")
    names = [f".{name}" for name, _ in subject.model.named_modules()]
    absent = [target for target in targets if not any(name.endswith(f".{target}") for name in names)]
    _require(not absent, f"the model has no module called {', '.join(absent)}")


def tokenizer(subject: Subject) -> None:
    """Text survives encoding and decoding, every id has a row, and the chat template holds the messages."""
    own = subject.tokenizer
    for text in _TEXTS:
        decoded = own.decode(own.encode(text, add_special_tokens=False))
        # A vocabulary that normalises gives full-width punctuation back as ASCII.
        _require(decoded in (text, unicodedata.normalize("NFKC", text)), f"{text!r} comes back as {decoded!r}")
    rows = subject.model.get_input_embeddings().num_embeddings
    _require(fits_rows(own, rows), f"the tokenizer has {len(own)} tokens, but the embedding {rows} rows")
    if own.chat_template:
        encoded = encode_conversation(
            own, [{"role": "user", "content": "Ping"}, {"role": "assistant", "content": "Pong"}]
        )
        marked = own.decode([i for i, mark in zip(encoded.ids, encoded.assistant_mask, strict=True) if mark])
        _require("Ping" in own.decode(encoded.ids), "the chat template leaves out the user's message")
        _require("Pong" in marked and "Ping" not in marked, f"the chat template marks {marked!r} as the reply 'Pong'")


def cache(subject: Subject) -> None:
    """Steps on the cache give the logits of one pass over the whole text."""
    sequence, stepwise = _step_logits(subject.model, subject.ids)
    whole = _logits(subject.model, sequence[:, :-1], use_cache=False)[:, -_NEW_TOKENS:]
    _require_close(stepwise, whole, subject.tolerance, "with a cache and without")


def padding(subject: Subject) -> None:
    """A row of a left-padded batch gives what it gives alone."""
    length = subject.ids.shape[1] // 2
    batch, mask = subject.ids.repeat(2, 1), torch.ones_like(subject.ids).repeat(2, 1)
    batch[1, :length], mask[1, :length] = subject.tokenizer.pad_token_id, 0
    sequences, padded = _step_logits(subject.model, batch, mask)
    alone = _logits(subject.model, sequences[1:, length:-1])[:, -_NEW_TOKENS:]
    _require_close(padded[1:], alone, subject.tolerance, "padded and alone")


def save_and_reload(subject: Subject) -> None:
    """A saved folder is recognised, and gives the same logits and ids."""
    subject.require_float()
    with _scratch() as folder:
        with transformers_bars():
            subject.release().save_pretrained(folder)
        subject.tokenizer.save_pretrained(folder)
        saved = resolve(folder, trust_remote_code=subject.resolved.trust_remote_code)
        _require_close(_logits(subject.load(saved), subject.ids), subject.logits, _EXACT, "saved and live")
        again = load_tokenizer(saved)
    for text in _TEXTS:
        _require(
            again.encode(text) == subject.tokenizer.encode(text), f"the saved tokenizer encodes {text!r} otherwise"
        )


def merge(subject: Subject) -> None:
    """A random adapter, merged, gives the logits of the live adapter."""
    subject.require_float()
    import_bitsandbytes()
    from peft import LoraConfig, get_peft_model

    targets = subject.resolved.lora_targets() or "all-linear"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        adapted = get_peft_model(subject.release(), LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    live = _logits(adapted.eval(), subject.ids)
    _require(_distance(live, subject.logits) > 10 * _EXACT, "an adapter on the LoRA targets does not change the logits")
    with _scratch() as folder:
        adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
        del adapted
        name = subject.resolved.model_type
        base = {"base": name, "model_dir": subject.resolved.folder} if name else {"base": subject.resolved.folder}
        merge_adapter(adapter=folder / "adapter", save_dir=folder / "merged", dtype="float32", **base)
        merged = _logits(subject.load(resolve(folder / "merged")), subject.ids)
    _require_close(merged, live, _EXACT, "merged and live")


def low_bit(subject: Subject) -> None:
    """In 8 bits the model stays close, `generate` agrees with it, and it survives saving."""
    subject.require_float()
    from lmkin.loading.low_bit import load_quantized

    _require_true_description(subject.resolved)  # Otherwise this would pass on the ordinary path.
    subject.release()
    model = load_quantized(subject.resolved, "sym_int8")
    logits = _logits(model, subject.ids)
    _require_close(logits, subject.logits, _EIGHT_BITS, "8 bits and float")
    sequence, stepwise = _step_logits(model, subject.ids)
    with _scratch() as folder:
        model.save_low_bit(folder / "saved")
        del model
        _require_close(
            _logits(subject.load(resolve(folder / "saved")), subject.ids), logits, 0, "8 bits, saved and live"
        )
    whole = _logits(subject.model, sequence[:, :-1])[:, -_NEW_TOKENS:]
    _require_close(stepwise, whole, _EIGHT_BITS, "generating in 8 bits and float")


def reference(subject: Subject, recorded: Reference) -> None:
    """The model gives the logits that its authors' own code gave."""
    rows = subject.model.get_input_embeddings().num_embeddings
    _require(recorded.ids.max() < rows, f"the reference has the id {recorded.ids.max()}, but the model {rows} rows")
    mask = torch.ones_like(recorded.ids) if recorded.mask is None else recorded.mask
    tolerance = max(subject.tolerance, recorded.tolerance)
    for ids, logits, real in zip(recorded.ids, recorded.logits, mask.bool(), strict=True):
        _require_close(_logits(subject.model, ids[real][None])[0], logits[real], tolerance, "lmkin and the reference")


CHECKS: dict[str, Callable[[Subject], None]] = {
    check.__name__: check
    for check in (hooks, weights, lora_targets, tokenizer, cache, padding, save_and_reload, merge, low_bit)
}
