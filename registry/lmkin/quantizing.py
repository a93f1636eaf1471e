"""`quantize`: from any model to a low-bit folder."""

import logging
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from lmkin.calibration.fidelity import Fidelity
from lmkin.calibration.options import Calibrate, CalibrationData, Encoding, Size, type_and_size
from lmkin.checkpoints.layout import weight_files
from lmkin.flags import Flag, Overwrite, ShardSize
from lmkin.host.resolve import Location, resolve
from lmkin.weights.block_formats import BEST_PLAIN, TYPE_NAMES

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quantized:
    folder: Path
    low_bit: str
    """The type that the model goes by."""
    size: int
    """Of its weight files, in bytes."""
    fidelity: Fidelity | None = None
    """If it was calibrated."""


def quantize(
    model: Location,
    out: Location,
    *,
    low_bit: Annotated[
        str | None, Flag(f"One of {TYPE_NAMES}.", metavar="TYPE", unset="the best calibrated mix of about 4.5 bits")
    ] = None,
    size: Size = None,
    calibrate: Calibrate = False,
    calibration_data: CalibrationData = None,
    encoding: Encoding = None,
    keep_float: Annotated[
        Collection[str] | None, Flag("Leave this module in float. May be repeated.", metavar="MODULE", repeats=True)
    ] = None,
    max_shard_size: ShardSize = "2GB",
    overwrite: Overwrite = False,
    hub: str | None = None,
    revision: str | None = None,
    model_dir: Location | None = None,
    trust_remote_code: bool = False,
) -> Quantized:
    """Save `model`, a name, hub id, folder or GGUF file, as the low-bit folder `out`, or raise and write nothing.

    Without `low_bit` it is calibrated, if it is of a kind that can be. Another tool's packed model keeps its types.
    """
    from lmkin.checkpoints.atomic import check_target
    from lmkin.checkpoints.writer import parse_size
    from lmkin.data.corpus import open_corpus

    # A mistake in these should not cost a download.
    form, most = type_and_size(low_bit, size)
    shard_size = parse_size(max_shard_size)
    check_target(out := os.fspath(out), overwrite=overwrite)
    corpus = None if calibration_data is None else open_corpus(calibration_data, encoding=encoding)
    resolved = resolve(model, model_dir=model_dir, hub=hub, revision=revision, trust_remote_code=trust_remote_code)
    target = check_target(out, overwrite=overwrite, inputs=[resolved.folder])

    from lmkin.calibration.job import calibrated_for
    from lmkin.calibration.model import CannotCalibrate
    from lmkin.loading.low_bit import load_quantized
    from lmkin.modeling.lowbit.model import runtime_info
    from lmkin.modeling.lowbit.saving import save_new
    from lmkin.weights.folder import check_first_rounding, is_low_bit

    def save(quantized: Any, fidelity: Fidelity | None = None) -> Quantized:
        save_new(quantized, target, max_shard_size=shard_size, overwrite=overwrite)
        runs = runtime_info(quantized)
        assert runs is not None
        if runs.reason:
            logger.info("It will take the ordinary path, which is slower: %s.", runs.reason)
        return Quantized(target, runs.low_bit, sum(file.stat().st_size for file in weight_files(target)), fidelity)

    options: dict[str, Any] = {
        "left_in_float": [keep_float] if isinstance(keep_float, str) else sorted(keep_float or ())
    }
    is_asked = calibrate or corpus or most
    # Nothing betters integers that blocks hold exactly.
    is_exact = is_low_bit(resolved) or (resolved.architecture and resolved.architecture.packed_bits == 4)
    if is_asked or not (form or is_exact):
        try:
            with calibrated_for(target, resolved, form, corpus, most, _folder_size, shard_size, **options) as done:
                return save(*done)
        except CannotCalibrate as refusal:
            if is_asked:
                raise
            logger.info("It is rounded to %s without calibration. %s", (form := BEST_PLAIN).name, refusal.cause)
    if is_low_bit(resolved):  # Without a type, the loader would simply open it.
        check_first_rounding(resolved)
    return save(load_quantized(resolved, form, **options))


def _folder_size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
