"""`get_model_tokenizer`: a model and its tokenizer, each made by the plugin that owns it."""

from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lmkin.host.resolve import Location, resolve_keywords
from lmkin.loading import model as loading
from lmkin.modeling.devices import as_torch_dtype
from lmkin.text.loading import load_tokenizer


def get_model_tokenizer(
    model_type: Location,
    torch_dtype: torch.dtype | str | None = None,
    load_model: bool = True,
    *,
    model_dir: Location | None = None,
    hub: str | None = None,
    revision: str | None = None,
    **model_kwargs: Any,
) -> tuple[PreTrainedModel | None, PreTrainedTokenizerBase, str]:
    """Load a model, and return it with its tokenizer and its folder.

    Args:
        model_type: A name from `list_models()`, a hub id `owner/name`, or a folder.
        torch_dtype: A `torch.dtype` or its name. The default is the plugin's, else the checkpoint's own.
        load_model: If false, no weights are downloaded and the model is `None`.
        model_dir: A folder to take the named model's files from.
        hub: `"huggingface"` or `"modelscope"`. The default is `LMKIN_HUB`, else a complete cached copy from either,
            else the first that answers.
        revision: A branch, tag or commit, instead of the plugin's.
        **model_kwargs: For `from_pretrained`. `device_map` defaults to `"auto"`.
    """
    as_torch_dtype(model_kwargs.get("dtype", torch_dtype))  # A mistyped name should not cost a download.
    source = {"model_dir": model_dir, "hub": hub, "revision": revision}
    resolved = resolve_keywords(model_type, model_kwargs, **source, weights=load_model, ownerless_ids=False)
    tokenizer = load_tokenizer(resolved, for_model=load_model)
    model = loading.load_model(resolved, torch_dtype, tokenizer=tokenizer, **model_kwargs) if load_model else None
    return model, tokenizer, str(resolved.folder)
