"""The four Auto classes, with the calls that BigDL-LLM and IPEX-LLM have."""

import logging
from typing import Any, ClassVar

import transformers
from transformers import PreTrainedModel

from lmkin.calibration.model import load_calibrated
from lmkin.data.corpus import Corpus, open_corpus
from lmkin.errors import UsageError
from lmkin.host.resolve import Location, ResolvedModel, resolve_keywords
from lmkin.loading.model import load_model
from lmkin.weights.block_formats import BlockFormat, block_format
from lmkin.weights.folder import is_low_bit

logger = logging.getLogger(__name__)

# BigDL's switches for things that are always on here, or that concern its GPU back end.
_WITHOUT_EFFECT = ("optimize_model", "cpu_embedding", "disk_embedding", "lightweight_bmm", "low_cpu_mem_usage")
_NOT_OFFERED = ("embedding_qtype", "enable_xetla", "imatrix", "mixed_precision", "speculative")


class _LowBitAuto:
    _auto_class: ClassVar[Any]

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: Location,
        *,
        load_in_4bit: bool = False,
        load_in_low_bit: str | None = None,
        modules_to_not_convert: list[str] | str | None = None,
        calibrate: bool = False,
        calibration_data: Location | None = None,
        encoding: str | None = None,
        **options: Any,
    ) -> PreTrainedModel:
        """Load a model, quantising each linear layer as it is read.

        Args:
            pretrained_model_name_or_path: A name from `lmkin.list_models()`, a hub id or a folder.
            load_in_4bit: The same as `load_in_low_bit="sym_int4"`.
            load_in_low_bit: A type such as `iq4_nl`, `sym_int8` or `Q4_K_M`. It wins over
                `load_in_4bit`. With neither, the model is loaded as it is stored.
            modules_to_not_convert: Names of modules, or parts of their paths, to leave in float.
            calibrate: Round by what the layers do to text that the model writes. It takes minutes, so save the result.
            calibration_data: Calibrate on this file instead: plain text, or examples as `tune` reads them.
            encoding: That file's, if it is not UTF-8.
            **options: `torch_dtype` (float32 unless given), `model_dir`, `hub`, `revision`, `trust_remote_code`,
                and those of transformers' `from_pretrained`.
        """
        if load_in_low_bit is None and load_in_4bit:
            load_in_low_bit = "sym_int4"
        form = None if load_in_low_bit is None else block_format(load_in_low_bit)
        if form is None and (calibrate or calibration_data is not None):
            raise UsageError('Calibration chooses low-bit weights, so it needs a type: load_in_low_bit="iq4_nl", say.')
        corpus = None if calibration_data is None else open_corpus(calibration_data, encoding=encoding)
        resolved = _resolve(pretrained_model_name_or_path, options)
        if form is None:
            options = options if is_low_bit(resolved) else {"device_map": "cpu", **options}
            return load_model(resolved, blocks=is_low_bit(resolved), auto_class=cls._auto_class, **options)
        left = [modules_to_not_convert] if isinstance(modules_to_not_convert, str) else modules_to_not_convert
        # BigDL lets one list of names serve many models.
        options |= {"auto_class": cls._auto_class, "left_in_float": left or (), "tolerate_absent": True}
        if calibrate or corpus:
            return _calibrated(resolved, form, corpus, options)
        return load_model(resolved, blocks=form, **options)

    @classmethod
    def load_low_bit(cls, pretrained_model_name_or_path: Location, **options: Any) -> PreTrainedModel:
        """Load what `save_low_bit` wrote, here or in bigdl-llm 2.4 or ipex-llm 2.2. Options are as above."""
        resolved = _resolve(pretrained_model_name_or_path, options)
        if not is_low_bit(resolved):
            raise UsageError(
                f"{resolved.folder} holds a float model, not a low-bit one. Quantise it with "
                "from_pretrained(..., load_in_4bit=True) or `lmkin quantize`."
            )
        asked = options.pop("load_in_low_bit", None)
        if options.pop("load_in_4bit", False) and asked is None:
            asked = "sym_int4"
        options.pop("modules_to_not_convert", None)  # BigDL needs telling again; here each tensor's dtype says.
        model = load_model(resolved, blocks=True, auto_class=cls._auto_class, **options)
        if asked is not None and block_format(asked).name != (saved := model._low_bit.origin.form).name:
            raise UsageError(f"{resolved.folder} is {saved.name}. For {asked}, quantise the float model again.")
        return model


def _calibrated(resolved: ResolvedModel, form: BlockFormat, corpus: Corpus | None, options: Any) -> PreTrainedModel:
    model, fidelity = load_calibrated(resolved, form, corpus, **options)
    logger.info("Calibrated to %.1f MB: %s.", model.get_memory_footprint() / 1e6, fidelity)
    return model


def _resolve(model: Location, options: dict[str, Any]) -> ResolvedModel:
    """Takes out of `options` those that say where the model comes from."""
    for name in _WITHOUT_EFFECT:
        options.pop(name, None)
    if options.pop("load_in_8bit", False):
        raise UsageError('load_in_8bit is bitsandbytes\' option. Here it is load_in_low_bit="sym_int8".')
    for name in _NOT_OFFERED:
        if options.pop(name, None):
            raise UsageError(f"lmkin does not have BigDL's option {name}. Leave it out.")
    if "dtype" in options:
        options["torch_dtype"] = options.pop("dtype")
    options.setdefault("hub", options.pop("model_hub", None))
    return resolve_keywords(model, options)


class AutoModel(_LowBitAuto):
    """A model without a head. A family with a plugin's class comes with its head, as the vendors' does."""

    _auto_class = transformers.AutoModel


class AutoModelForCausalLM(_LowBitAuto):
    """A decoder with its language-model head."""

    _auto_class = transformers.AutoModelForCausalLM


class AutoModelForSeq2SeqLM(_LowBitAuto):
    """An encoder and decoder for text, such as T5."""

    _auto_class = transformers.AutoModelForSeq2SeqLM


class AutoModelForSpeechSeq2Seq(_LowBitAuto):
    """An encoder and decoder for speech, such as Whisper."""

    _auto_class = transformers.AutoModelForSpeechSeq2Seq
