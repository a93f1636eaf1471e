"""The options that `batch` and `serve` share. Every command imports this, so it imports nothing heavy."""

from os import PathLike
from typing import Annotated

from lmkin.flags import Flag

DEFAULT_PARALLEL = 16
DEFAULT_CACHE_SIZE = "4GB"
DEFAULT_PROMPT_CACHE_SIZE = "10GB"

LowBit = Annotated[str | None, Flag("Run on the CPU in sym_int4 and the like.", metavar="TYPE")]
Dtype = Annotated[str | None, Flag("float32, float16 or bfloat16.", unset="what is fast on the device")]
Speculate = Annotated[bool, Flag("On the fast path, guess several tokens a step. It changes no reply.")]
Parallel = Annotated[int, Flag("How many replies are written at once.")]
CacheSize = Annotated[int | str, Flag("The memory for all caches together.", metavar="SIZE")]
PromptCache = Annotated[
    str | PathLike[str] | None, Flag("Keep prompts in this folder, so that later runs start at once.", metavar="DIR")
]
PromptCacheSize = Annotated[int | str, Flag("The most that this folder may hold.", metavar="SIZE")]
