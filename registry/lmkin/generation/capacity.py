"""How much is worked on at once."""

import logging
import sys
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Self

from lmkin.checkpoints.writer import parse_size
from lmkin.errors import UsageError
from lmkin.generation.model import TextModel
from lmkin.generation.options import only_in_generate
from lmkin.generation.prompt_cache import PromptCache

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Capacity:
    parallel: int
    cache_bytes: int
    kept_caches: int
    """How many outlive their replies."""
    prefill: int = 256
    """The most tokens of prompts in a step, which nobody can join or leave."""
    prompt_cache: PromptCache | None = None

    @classmethod
    def of(cls, parallel: int, cache_size: int | str) -> Self:
        if parallel < 1:
            raise UsageError(f"parallel must be 1 or more, not {parallel}.")
        return cls(parallel, _bytes(cache_size, "cache size"), max(32, 2 * parallel))

    def with_prompt_cache(self, folder: str | PathLike[str] | None, size: int | str) -> Self:
        """It serves the models that go through `fit`."""
        limit = _bytes(size, "prompt cache's size")
        return self if folder is None else replace(self, prompt_cache=PromptCache(folder, limit))

    def fit(self, models: Sequence[TextModel]) -> list[TextModel]:
        """The models, with no longer a context than the caches' memory holds."""
        bytes_for = models[0].backend.new_cache(models[0].cache_dtype).bytes_for
        lengths = range(1, max(model.context_length for model in models) + 1)
        longest = bisect_right(lengths, self.cache_bytes, key=bytes_for)
        if bytes_for(2) > self.cache_bytes:
            raise UsageError(f"One token takes {bytes_for(1):,} bytes of cache. Raise --cache-size.")
        if longest < models[0].context_length:
            logger.info("The context is %s tokens, which is what --cache-size holds.", f"{longest:,}")
        if self.prompt_cache:
            for model in models:
                if lacking := only_in_generate(model.settings):
                    raise UsageError(f"--prompt-cache cannot be combined with {lacking} in the model's settings.")
                self.prompt_cache.take_on(model)
        return [replace(model, context_length=min(model.context_length, longest)) for model in models]


def _bytes(size: int | str, what: str) -> int:
    try:
        return parse_size(size)
    except UsageError:
        raise UsageError(f"The {what} must be like 500MB or 4GB, not {size!r}.") from None


ONE_CONVERSATION = Capacity(parallel=1, cache_bytes=sys.maxsize, kept_caches=1, prefill=4096)
