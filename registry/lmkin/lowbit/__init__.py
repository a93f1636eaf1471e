"""Models with 4-, 5- or 8-bit weights, for CPUs."""

from lmkin.lowbit.auto import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq
from lmkin.modeling.lowbit.model import runtime_info

__all__ = ["AutoModel", "AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq", "runtime_info"]
