"""The LoRA that ms-swift saves with its own tuner: peft's, in a subfolder and with a few more fields."""

from pathlib import Path

from lmkin.adapters.fields import Fields
from lmkin.adapters.lora_config import CONFIG_FILE
from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.errors import UsageError

_SUBFOLDER = "default"
_EXTRA_STATES = "extra_states"
_REFUSED = {
    "use_qa_lora": "QA-LoRA pools the inputs of a GPTQ layer",
    "use_merged_linear": "it adapts only parts of a fused layer",
}
# These shape training.
_WITHOUT_EFFECT = ("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", "lr_ratio", "model_key_mapping")


def config_folder(folder: Path) -> Path:
    """Where the adapter's config and its LoRA tensors are. Its tokenizer and other side files stay in `folder`."""
    if not (folder / _SUBFOLDER / CONFIG_FILE).is_file():
        return folder
    is_own = (folder / CONFIG_FILE).is_file() and not _lists_extra_states(folder)
    return folder if is_own else folder / _SUBFOLDER


def extra_state_folders(folder: Path) -> list[Path]:
    """Whole tensors that were trained beside the LoRA layers."""
    return [place for place in (folder, folder / _EXTRA_STATES) if _lists_extra_states(place)]


def _lists_extra_states(folder: Path) -> bool:
    return "extra_state_keys" in read_optional_json(folder / CONFIG_FILE)


def as_peft_fields(settings: Fields) -> None:
    """Leave only the fields that peft has."""
    fields = settings.fields
    for key, reason in _REFUSED.items():
        if fields.pop(key, None):
            raise UsageError(f"{settings.path} sets {key}, which lmkin can neither run nor merge: {reason}")
    if (method := fields.pop("swift_type", None)) is not None:
        if str(method).upper() != "LORA":
            raise UsageError(f"{settings.path} has swift_type {method}; of ms-swift's own tuners, lmkin takes LORA")
        fields["peft_type"] = "LORA"
        fields.pop("enable_lora", None)  # It counts only with use_merged_linear.
    for key in _WITHOUT_EFFECT:
        fields.pop(key, None)
