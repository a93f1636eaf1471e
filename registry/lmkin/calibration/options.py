"""The options of the jobs that can calibrate. Imports quickly, since every command does so."""

from typing import Annotated

from lmkin.errors import UsageError
from lmkin.flags import Flag
from lmkin.host.resolve import Location
from lmkin.weights.block_formats import BlockFormat, block_format

Calibrate = Annotated[bool, Flag("Round a named type by what the layers do to text: far less error, in minutes.")]
Size = Annotated[
    int | str | None,
    Flag("The most that the result may take on disk, such as 4.2GB. It is calibrated to fit.", metavar="SIZE"),
]
CalibrationData = Annotated[
    Location | None,
    Flag(
        "Calibrate on this text, or on examples as `lmkin tune` reads them.",
        metavar="FILE",
        unset="text that the model writes",
    ),
]
Encoding = Annotated[str | None, Flag("The encoding of --calibration-data.", unset="UTF-8")]


def type_and_size(low_bit: str | None, size: int | str | None) -> tuple[BlockFormat | None, int | None]:
    from lmkin.checkpoints.writer import parse_size

    if low_bit is not None and size is not None:
        raise UsageError("--size chooses each tensor's type, so it does not go with --low-bit. Leave one of them out.")
    return None if low_bit is None else block_format(low_bit), None if size is None else parse_size(size, "size")
