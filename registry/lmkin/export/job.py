"""`export_model`: check what can be checked cheaply, then hand over to the format's writer."""

from pathlib import Path
from typing import Annotated

from lmkin.calibration.fidelity import Fidelity
from lmkin.calibration.options import Calibrate, CalibrationData, Encoding, Size, type_and_size
from lmkin.errors import UsageError
from lmkin.flags import Flag, Overwrite, ShardSize
from lmkin.gguf.files import is_gguf_name
from lmkin.host.resolve import Location, resolve
from lmkin.weights.block_formats import TYPE_NAMES


class Exported(list[Path]):
    """What was written."""

    fidelity: Fidelity | None = None
    """If it was calibrated."""


def export_model(
    model: Location,
    out: Location,
    to: str,
    *,
    low_bit: Annotated[str | None, Flag(f"For GGUF: {TYPE_NAMES}.", metavar="TYPE", unset="16 bits")] = None,
    size: Size = None,
    calibrate: Calibrate = False,
    calibration_data: CalibrationData = None,
    encoding: Encoding = None,
    allow_other_ids: Annotated[
        bool, Flag("Write a GGUF file even if llama.cpp would tokenise some text otherwise.")
    ] = False,
    max_shard_size: ShardSize = "2GB",
    overwrite: Overwrite = False,
    model_dir: Location | None = None,
    hub: str | None = None,
    revision: str | None = None,
) -> Exported:
    """Write `model` for other tools, or raise and write nothing. Returns what was written.

    Args:
        model: A registered name, a hub id or a folder, which may be a low-bit one.
        out: A folder for `"transformers"`, a file for `"gguf"`.
        to: `"transformers"` for one of its own architectures, or `"gguf"`, which puts an Ollama Modelfile beside `out`.
    """
    from lmkin.checkpoints.atomic import check_target
    from lmkin.checkpoints.writer import parse_size
    from lmkin.data.corpus import open_corpus

    to = to.strip().lower()
    if to not in ("transformers", "gguf"):
        raise UsageError(f"Cannot export to {to!r}. Choose transformers or gguf.")
    calibrate = calibrate or calibration_data is not None or size is not None
    if (low_bit is not None or calibrate) and to != "gguf":
        raise UsageError(
            "--low-bit goes with --to gguf, as do --size and calibration. For a low-bit folder, use `lmkin quantize`."
        )
    (form, most), shard_size = type_and_size(low_bit or None, size), parse_size(max_shard_size)
    check_target(Path(out), overwrite=overwrite, folder=to != "gguf")
    if to == "gguf":
        _refuse_other_file(Path(out).expanduser())
    corpus = None if calibration_data is None else open_corpus(calibration_data, encoding=encoding)
    resolved = resolve(model, model_dir=model_dir, hub=hub, revision=revision, ownerless_ids=False)
    target = check_target(Path(out), overwrite=overwrite, inputs=[resolved.folder], folder=to != "gguf")

    from lmkin.export.model import open_model

    opened = open_model(resolved, to)
    if to == "gguf":
        from lmkin.export.gguf_file import GgufExport

        export = GgufExport(opened, target, form, overwrite=overwrite, allow_other_ids=allow_other_ids)
        if not calibrate:
            return Exported(export.write())
        paths, fidelity = export.write_calibrated(corpus, most)
        written = Exported(paths)
        written.fidelity = fidelity
        return written
    from lmkin.export.stock import write_stock

    return Exported(write_stock(opened, target, shard_size, overwrite=overwrite))


def _refuse_other_file(out: Path) -> None:
    """`overwrite` is for an earlier export, and a slip in the name should not cost another file."""
    if out.is_file() and not is_gguf_name(out):
        with out.open("rb") as file:
            if not b"GGUF".startswith(file.read(4)):
                raise UsageError(
                    f"the output {out} is no GGUF file, so --overwrite does not replace it; choose another"
                )
