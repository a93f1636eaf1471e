"""A calibrated GGUF file, which holds the very blocks that `lmkin quantize --calibrate` would save."""

from dataclasses import replace
from pathlib import Path

import gguf

from lmkin.calibration.model import load_calibrated
from lmkin.checkpoints.claim import claim
from lmkin.data.corpus import Corpus
from lmkin.export.gguf_file import write_gguf
from lmkin.export.gguf_vocabulary import add_vocabulary
from lmkin.export.model import ExportedModel
from lmkin.export.modelfile import Modelfile
from lmkin.host.resolve import resolve
from lmkin.weights.block_formats import BLOCK, BlockFormat
from lmkin.weights.folder import open_weights
from lmkin.weights.roles import DecoderWeights


def write_calibrated_gguf(
    model: ExportedModel, target: Path, form: BlockFormat, corpus: Corpus | None, *, overwrite: bool
) -> list[Path]:
    # What writing would refuse is refused before the wait.
    add_vocabulary(gguf.GGUFWriter(None, model.target.name), model)
    Modelfile(model, target, model.context_length(), overwrite=overwrite)
    calibrated = load_calibrated(model.resolved, form, corpus)
    # Beside the target, since the system's temporary folder is often in memory, or small.
    with claim(target.with_name(f"{target.name}.blocks")) as scratch:
        calibrated.save_low_bit(folder := scratch.staging / "model")
        del calibrated
        saved = replace(model.resolved, folder=folder, config=resolve(folder).config)
        weights = DecoderWeights(open_weights(saved), model.architecture)
        weights.tied = model.weights.tied
        for ours, originals in zip(
            [weights.outer, *weights.blocks], [model.weights.outer, *model.weights.blocks], strict=True
        ):
            for role, tensor in ours.items():
                if len(tensor.shape) == 2 and (tensor.form is None or tensor.shape[1] % BLOCK):
                    ours[role] = replace(originals[role], dtype="float16", computed=False)  # As without calibration.
        return write_gguf(replace(model, weights=weights, low_bit=form), target, form, overwrite=overwrite)
