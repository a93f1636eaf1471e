"""The options of the jobs that can calibrate. Imports quickly, since every command does so."""

from typing import Annotated

from lmkin.flags import Flag
from lmkin.host.resolve import Location

Calibrate = Annotated[bool, Flag("Round by what the layers do to text: far less error, in minutes.")]
CalibrationData = Annotated[
    Location | None,
    Flag(
        "Calibrate on this text, or on examples as `lmkin tune` reads them.",
        metavar="FILE",
        unset="text that the model writes",
    ),
]
Encoding = Annotated[str | None, Flag("The encoding of --calibration-data.", unset="UTF-8")]
