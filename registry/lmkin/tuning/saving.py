"""What an adapter's folder holds."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from lmkin.adapters.lora_config import CONFIG_FILE
from lmkin.adapters.record import AdapterRecord, write_record
from lmkin.checkpoints.jsonfile import write_json
from lmkin.checkpoints.side_files import write_templates
from lmkin.errors import LmkinError, StorageError, UsageError

_FAILED_WRITE = re.compile("PytorchStreamWriter|unexpected pos|iostream error|cannot be opened|open file failed")


@contextmanager
def write_failures(folder: Path) -> Iterator[None]:
    """Of a write that the system refuses, torch and safetensors each make an error of their own."""
    try:
        yield
    except (LmkinError, torch.OutOfMemoryError):
        raise
    except (OSError, RuntimeError, SafetensorError) as error:
        if isinstance(error, RuntimeError) and not _FAILED_WRITE.search(str(error)):
            raise
        reason = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        raise StorageError(
            f"cannot write {folder} ({reason}). If the disk is full, make room. Then go on with --resume."
        ) from error


def save_adapter(model: Any, folder: Path, *, with_embeddings: bool = False) -> None:
    """peft's two files. `with_embeddings` is for an adapter that brought its own."""
    if not all(parameter.isfinite().all() for parameter in model.parameters() if parameter.requires_grad):
        raise UsageError("training diverged: the adapter has weights that are not numbers. Lower --learning-rate.")
    # Left to find out whether the embedding is the base's, peft would ask the Hub.
    with write_failures(folder):
        model.save_pretrained(folder, save_embedding_layers=with_embeddings)
    # A form with nothing filled in.
    (folder / "README.md").unlink(missing_ok=True)


def save_with_record(model: Any, record: AdapterRecord, save_directory: Any, *arguments: Any, **options: Any) -> None:
    """peft's `save_pretrained`, with the record beside each adapter. All but the default one go into subfolders."""
    type(model).save_pretrained(model, save_directory, *arguments, **options)
    for name in model.peft_config if options.get("is_main_process", True) else ():
        folder = Path(save_directory, "" if name == "default" else name)
        if name in (options.get("selected_adapters") or [name]) and (folder / CONFIG_FILE).is_file():
            write_record(folder, record)


@dataclass(frozen=True)
class Description:
    """What makes an adapter usable: its base, and the format in which it chats."""

    record: AdapterRecord
    templates: dict[str, str]
    generation_config: dict[str, Any] | None
    tokenizer_files: dict[str, Path]
    with_embeddings: bool = False

    def write(self, folder: Path) -> None:
        write_record(folder, self.record)
        write_templates(folder, self.templates)
        if self.generation_config is not None:
            write_json(folder / "generation_config.json", self.generation_config)
