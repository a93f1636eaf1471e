"""An option is written once: as a keyword of a job's function, annotated with what its command-line flag adds."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated


@dataclass(frozen=True)
class Flag:
    """As in `rank: Annotated[int, Flag("LoRA rank.")] = 16`. The keyword gives the flag its name, type and default."""

    help: str
    _: KW_ONLY
    metavar: str | None = None
    unset: str | None = None
    """What happens without the flag, where the default is `None`."""
    panel: str | None = None
    also: str | None = None
    """A second name."""
    repeats: bool = False


ShardSize = Annotated[int | str, Flag("The largest weight file, such as 500MB.", metavar="SIZE")]
Overwrite = Annotated[bool, Flag("Replace the model in OUT, and keep other files.")]
