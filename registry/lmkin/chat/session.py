"""Loading a model the way `lmkin chat` runs it."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lmkin.devices import fast_dtype
from lmkin.errors import UsageError
from lmkin.loading import load_model, load_tokenizer
from lmkin.lowbit.folder import is_low_bit
from lmkin.resolve import ResolvedModel


def load_for_chat(
    resolved: ResolvedModel, *, adapter: Path | None = None, low_bit: str | None = None, dtype: str | None = None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    tokenizer = None if adapter else load_tokenizer(resolved)

    def load(**model_kwargs: Any) -> PreTrainedModel:
        if low_bit is not None:
            from lmkin.lowbit.loading import load_quantized

            return load_quantized(resolved, low_bit, dtype)
        if is_low_bit(resolved.config):
            return load_model(resolved, dtype)
        recorded = model_kwargs.pop("torch_dtype", None)
        return load_model(resolved, dtype or recorded or fast_dtype(resolved), tokenizer=tokenizer, **model_kwargs)

    if adapter:
        from lmkin.tuning.adapters import load_with_adapter

        model, tokenizer = load_with_adapter(resolved, adapter, load)
    else:
        model = load()
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise UsageError(f"{resolved.folder} holds a {type(model).__name__}, which does not turn text into text.")
    return model, tokenizer


def sampling_options(resolved: ResolvedModel, temperature: float | None) -> dict[str, Any]:
    """What to pass to `generate` over the checkpoint's own generation config."""
    if temperature == 0:
        return {"do_sample": False, "repetition_penalty": 1.0}
    options: dict[str, Any] = {}
    if resolved.chat_format is not None and not (resolved.folder / "generation_config.json").is_file():
        options |= resolved.chat_format.sampling
    return options if temperature is None else {**options, "do_sample": True, "temperature": temperature}


def runtime_note(model: PreTrainedModel) -> str:
    """For a low-bit model, which path and instruction set it runs on."""
    from lmkin.lowbit import runtime_info

    return str(runtime_info(model) or "")
