"""`quantize`: from any model to a low-bit folder."""

import logging
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from lmkin.calibration.options import Calibrate, CalibrationData, Encoding
from lmkin.checkpoints.layout import weight_files
from lmkin.flags import Flag, Overwrite, ShardSize
from lmkin.host.resolve import Location, resolve
from lmkin.weights.block_formats import FORMATS, block_format

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quantized:
    folder: Path
    low_bit: str
    """The type that the model goes by."""
    size: int
    """Of its weight files, in bytes."""


def quantize(
    model: Location,
    out: Location,
    *,
    low_bit: Annotated[
        str | None, Flag(f"One of {', '.join(FORMATS)}.", metavar="TYPE", unset="sym_int4, or a packed model's own")
    ] = None,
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
    """Save `model`, a name, hub id, folder or GGUF file, as the low-bit folder `out`, or raise and write nothing."""
    from lmkin.checkpoints.atomic import check_target
    from lmkin.checkpoints.writer import parse_size
    from lmkin.data.corpus import open_corpus

    # A mistake in these should not cost a download.
    form = None if low_bit is None else block_format(low_bit)
    shard_size = parse_size(max_shard_size)
    check_target(out := os.fspath(out), overwrite=overwrite)
    corpus = None if calibration_data is None else open_corpus(calibration_data, encoding=encoding)
    resolved = resolve(model, model_dir=model_dir, hub=hub, revision=revision, trust_remote_code=trust_remote_code)
    target = check_target(out, overwrite=overwrite, inputs=[resolved.folder])

    from lmkin.calibration.model import load_calibrated
    from lmkin.loading.low_bit import load_quantized
    from lmkin.modeling.lowbit.model import runtime_info
    from lmkin.modeling.lowbit.saving import save_new
    from lmkin.weights.folder import check_first_rounding, is_low_bit

    left_in_float = [keep_float] if isinstance(keep_float, str) else keep_float or ()
    if calibrate or corpus:
        quantized = load_calibrated(resolved, form, corpus, left_in_float=left_in_float)
    else:
        if is_low_bit(resolved):  # Without a type, the loader would simply open it.
            check_first_rounding(resolved)
        quantized = load_quantized(resolved, form, left_in_float=left_in_float)
    save_new(quantized, target, max_shard_size=shard_size, overwrite=overwrite)
    runs = runtime_info(quantized)
    assert runs is not None
    if runs.reason:
        logger.info("It will take the ordinary path, which is slower: %s.", runs.reason)
    return Quantized(target, runs.low_bit, sum(file.stat().st_size for file in weight_files(target)))
