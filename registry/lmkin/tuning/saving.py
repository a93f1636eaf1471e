"""What an adapter's folder holds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkin.adapters.record import AdapterRecord, write_record
from lmkin.checkpoints.jsonfile import write_json
from lmkin.errors import UsageError


def save_adapter(model: Any, folder: Path) -> None:
    """peft's two files."""
    if not all(parameter.isfinite().all() for parameter in model.parameters() if parameter.requires_grad):
        raise UsageError("training diverged: the adapter has weights that are not numbers. Lower --learning-rate.")
    # The base's embedding never changes. Left to find that out, peft would ask the Hub.
    model.save_pretrained(folder, save_embedding_layers=False)
    # A form with nothing filled in.
    (folder / "README.md").unlink(missing_ok=True)


@dataclass(frozen=True)
class Description:
    """What makes an adapter usable: its base, and the format in which it chats."""

    record: AdapterRecord
    template: str | None
    generation_config: dict[str, Any] | None

    def write(self, folder: Path) -> None:
        write_record(folder, self.record)
        if self.template is not None:
            (folder / "chat_template.jinja").write_bytes(self.template.encode())
        if self.generation_config is not None:
            write_json(folder / "generation_config.json", self.generation_config)
