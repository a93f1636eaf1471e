"""Exporting a model as one GGUF file, with its Modelfile."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lmkin.architecture import GGUF_NAMES
from lmkin.calibration.fidelity import Fidelity
from lmkin.checkpoints.atomic import atomic_file, check_room
from lmkin.checkpoints.claim import claim
from lmkin.checkpoints.config_edits import LEAST_DTYPE_KEY, least_dtype
from lmkin.checkpoints.provenance import Provenance
from lmkin.checkpoints.tensor_info import COMPUTE_DTYPES
from lmkin.data.corpus import Corpus
from lmkin.errors import UsageError
from lmkin.export.model import ExportedModel, float_chunks, runs
from lmkin.export.modelfile import Modelfile
from lmkin.gguf.agreement import fit_templates, other_ids
from lmkin.gguf.header import PLAIN_TYPES
from lmkin.gguf.metadata import TITLE_KEY
from lmkin.gguf.network import network_keys
from lmkin.gguf.tensors import stored_shape
from lmkin.gguf.vocabulary_writing import template_keys, vocabulary_keys
from lmkin.gguf.writer import TensorToWrite, file_size, general_keys, write_file
from lmkin.host.dispatch import GUESSED_TEMPLATE_KEY
from lmkin.host.gguf_folder import gguf_splitters
from lmkin.host.resolve import resolve
from lmkin.modeling.lowbit.formats import block_reader
from lmkin.progress import byte_bar
from lmkin.weights.block_choice import BlockTypes, role_of
from lmkin.weights.block_formats import BlockFormat
from lmkin.weights.folder import open_weights
from lmkin.weights.gguf_layout import for_file
from lmkin.weights.roles import DecoderWeights
from lmkin.weights.tensor import LazyTensor


class GgufExport:
    """Making one refuses all that can be refused without the weights, so that no calibration is waited for in vain."""

    def __init__(
        self, model: ExportedModel, target: Path, form: BlockFormat | None, *, overwrite: bool, allow_other_ids: bool
    ) -> None:
        self._model, self._target, self._overwrite = model, target, overwrite
        self._types, resolved = BlockTypes(model.stored, form, for_gguf=True), model.resolved
        main, length = self._types.main, model.context_length()
        if main and form and form.name != main.name:
            raise UsageError(
                f"{resolved.folder} is already {main.name}, and rounding twice loses accuracy. Leave --low-bit "
                "out, or export the float model."
            )
        if model.mapping.huge_inputs and _sums_all_inputs(self._types, model):
            raise UsageError(
                f"llama.cpp would write nonsense with {model.name} in {main and main.name}, since it sums that type's "
                "inputs in float16, which this family overflows. Export the float model with --size or another type."
            )
        title = (resolved.hub and resolved.model_id) or resolved.folder.name
        rows, mapping = model.architecture.vocab_size, model.mapping
        least = None if main else least_dtype(resolved.config)
        self._float_dtype = "float32" if least and least != "float16" else "float16"
        if resolved.may_overflow_float16 and not least:  # llama.cpp rounds a matrix's inputs to that matrix's type.
            own = model.weights.outer["embedding.weight"].dtype
            self._float_dtype = own if own in COMPUTE_DTYPES else "float32"
        plain_name = next(name for name, dtype in PLAIN_TYPES.items() if dtype == self._float_dtype)
        self._keys = general_keys(title, main.ggml_name if main else plain_name)
        self._keys |= Provenance.of_a_copy(model.stored.checkpoint).metadata | {LEAST_DTYPE_KEY: least}
        self._keys |= {GUESSED_TEMPLATE_KEY: "true"} if resolved.may_be_base else {}
        self._keys |= network_keys(model.architecture, model.target, length)
        self._keys |= vocabulary_keys(model.tokenizer, rows, model.stop_ids, mapping, gguf_splitters(), model.name)
        strips = model.target.strips_spaces(self._keys[TITLE_KEY])
        if not allow_other_ids and (texts := other_ids(model.tokenizer, self._keys, strips_spaces=strips)):
            raise UsageError(
                f"llama.cpp would give other ids than {model.name} knows to {texts}, and no GGUF file can change that. "
                "If you accept it, or will send it ids, pass --allow-other-ids (allow_other_ids=True)."
            )
        fit_templates(model.tokenizer, self._keys, strips_spaces=strips)
        self._keys |= template_keys(model.tokenizer, mapping.gguf_spellings)
        self._modelfile = Modelfile(model, target, length, overwrite=overwrite)

    def write_calibrated(self, corpus: Corpus | None, size: int | None) -> tuple[list[Path], Fidelity]:
        """With the very blocks that `lmkin quantize` would save."""
        from lmkin.calibration.job import calibrated_for

        with (
            calibrated_for(self._target, self._model.resolved, self._types.asked, corpus, size, self._size) as done,
            # Beside the target, since the system's temporary folder is often in memory, or small.
            claim(self._target.with_name(f"{self._target.name}.blocks")) as scratch,
        ):
            done.model.save_low_bit(folder := scratch.staging / "model")
            return self.write(folder), done.fidelity

    def _size(self, calibrated: Path) -> int:
        """Of all that is written."""
        size = file_size(calibrated / "header.gguf", self._model.target.name, *self._contents(calibrated))
        return size + self._modelfile.size

    def write(self, calibrated: Path | None = None) -> list[Path]:
        self._types.warn_of_rounding()
        model, (keys, tensors) = self._model, self._contents(calibrated)
        total = sum(tensor.nbytes for tensor in tensors.values())
        check_room(self._target, total)
        with (
            atomic_file(self._target, overwrite=self._overwrite, inputs=[model.resolved.folder]) as staged,
            byte_bar("Exporting", total) as progress,
        ):
            write_file(staged, model.target.name, keys, tensors, progress.update)
        # It appears last, so it never points at a file that is not there.
        return [self._target, self._modelfile.write()]

    def _contents(self, calibrated: Path | None) -> tuple[dict[str, Any], dict[str, TensorToWrite]]:
        """`calibrated` is a low-bit folder whose blocks take the place of the model's floats."""
        model = chosen = self._model
        types, keys = self._types, self._keys
        if calibrated:
            types = BlockTypes(
                saved := open_weights(replace(model.resolved, folder=calibrated, config=resolve(calibrated).config))
            )
            chosen = replace(model, weights=DecoderWeights(saved, model.architecture))
            chosen.weights.tied = model.weights.tied
            assert types.main is not None
            keys = keys | general_keys(keys[TITLE_KEY], types.main.ggml_name) | {LEAST_DTYPE_KEY: None}
        return keys, self._tensors(types, for_file(chosen.weights, model.target))

    def _tensors(self, types: BlockTypes, chosen: dict[str, LazyTensor]) -> dict[str, TensorToWrite]:
        model, names = self._model, self._model.target.names or GGUF_NAMES
        tensors = {}
        types = replace(types, network=replace(model.architecture, names=names), for_gguf=True)
        for name, tensor in for_file(model.weights, model.target).items():
            path, is_matrix, source = name.removesuffix(".weight"), len(tensor.shape) == 2, chosen[name]
            role = role_of(path, names, tied=model.weights.tied)
            if is_matrix and (form := types.of(path, source, role)):
                written = _in_blocks(source, form)
            else:
                written = _in_floats(tensor, self._dtype(tensor) if is_matrix and role != "router" else "float32")
            tensors[name] = replace(written, shape=stored_shape(name, tensor.shape, model.architecture, names))
        return tensors

    def _dtype(self, matrix: LazyTensor) -> str:
        if not self._model.stored.form:
            return self._float_dtype
        return matrix.dtype if not matrix.computed and matrix.dtype in COMPUTE_DTYPES else "float32"


def _sums_all_inputs(types: BlockTypes, model: ExportedModel) -> bool:
    """Where only some layers have such a type, calibration has seen that those are safe."""
    names = model.architecture.names
    ends = (names.embedding, names.head)
    forms = [
        form
        for name, form in types.by_name().items()
        if form and names.spelled(name).removesuffix(".weight") not in ends
    ]
    return bool(forms) and all(form.sums_inputs for form in forms)


def _in_blocks(tensor: LazyTensor, form: BlockFormat) -> TensorToWrite:
    return TensorToWrite(
        tensor.shape, form.ggml_name, lambda: (one.numpy() for one in map(block_reader(tensor, form), runs(tensor)))
    )


def _in_floats(tensor: LazyTensor, dtype: str) -> TensorToWrite:
    return TensorToWrite(
        tensor.shape, dtype, lambda: (one.contiguous().view(torch.uint8).numpy() for one in float_chunks(tensor, dtype))
    )
