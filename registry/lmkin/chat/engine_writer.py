"""A conversation's next tokens, from the engine."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lmkin.errors import UsageError
from lmkin.generation.answers import new_scheduler
from lmkin.generation.model import TextModel
from lmkin.generation.options import SAMPLING_OPTIONS, TRANSFORMERS_DEFAULTS, as_sampling
from lmkin.generation.scheduler import Generation


class EngineWriter:
    def __init__(self, model: TextModel, speculate: bool) -> None:
        self._model, self._scheduler = model, new_scheduler(model, speculate=speculate)

    def write(
        self, prompt: Sequence[int], max_tokens: int, options: Mapping[str, Any], take: Callable[[int], bool]
    ) -> None:
        """Give each token to `take`, until that says that the reply is over."""
        if unknown := sorted(options.keys() - {*SAMPLING_OPTIONS, "eos_token_id"}):
            raise UsageError(f"The engine has no option {unknown[0]!r}. It takes {', '.join(SAMPLING_OPTIONS)}.")
        sampling = as_sampling({**TRANSFORMERS_DEFAULTS, **self._model.settings, **options})
        generation = Generation(prompt=prompt, max_tokens=max_tokens, sampling=sampling, adapter=self._model.adapter)
        self._scheduler.add(generation)
        try:
            while not generation.finish:
                taken = len(generation.tokens)
                self._scheduler.step()
                if any(map(take, generation.tokens[taken:])):
                    return
        finally:
            self._scheduler.cancel(generation)
        if generation.error:
            raise generation.error
