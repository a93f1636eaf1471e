"""From OpenAI's requests to the pipeline's, or to the reason why they cannot be served."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmkin.errors import LmkinError
from lmkin.generation.model import TextModel
from lmkin.generation.options import SAMPLING_OPTIONS, with_seed_moved
from lmkin.generation.pipeline import Answer
from lmkin.generation.prompts import prompt_for
from lmkin.generation.request import Request, RequestError
from lmkin.serving.protocol import MAX_CHOICES, Body, ChatBody, CompletionBody, Refusal

_COMPLETION_TOKENS = 16  # OpenAI's default.


def chat_answers(body: ChatBody, model: TextModel) -> list[Answer]:
    if body.top_logprobs and not body.logprobs:
        raise Refusal(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
    if not model.tokenizer.chat_template:
        raise Refusal(400, "This model has no chat template. Give it a prompt at /v1/completions.", param="messages")
    request = Request(
        messages=[message.for_template() for message in body.messages],
        tools=[tool.model_dump(exclude_none=True) for tool in body.tools if body.tool_choice != "none"],
        template_options=body.template_options,
        max_tokens=body.token_limit,
        options=_options(body),
        stops=body.stop,
        one_call=not body.parallel_tool_calls,
        logprobs=body.top_logprobs if body.logprobs else None,
    )
    given_as = "chat_template_kwargs" if body.chat_template_kwargs else next(iter(body.template_options), "")
    return choices(model, request, body.n, {"template_options": given_as})


def completion_answers(body: CompletionBody, model: TextModel) -> list[Answer]:
    if body.best_of not in (None, body.n):
        raise Refusal(400, "best_of cannot be honoured unless it equals n.", param="best_of")
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise Refusal(400, f"The number of prompts times n may be at most {MAX_CHOICES}.", param="n")
    request = Request(
        max_tokens=_COMPLETION_TOKENS if body.token_limit is None else body.token_limit,
        options=_options(body),
        stops=body.stop,
        logprobs=body.logprobs,
        score_prompt=body.echo and body.logprobs is not None,
    )
    requests = [replace(request, text=text) for text in body.prompt]
    return [answer for one in requests for answer in choices(model, one, body.n, {"text": "prompt"})]


def choices(model: TextModel, request: Request, count: int, names: Mapping[str, str]) -> list[Answer]:
    """Answers that differ in their seeds. `names` are the protocol's own for the request's fields."""
    try:
        prompt, seeded = prompt_for(model, request), (with_seed_moved(request.options, i) for i in range(count))
        return [Answer(model, replace(request, options=options), prompt) for options in seeded]
    except RequestError as error:
        code = "context_length_exceeded" if error.too_long else None
        raise Refusal(400, str(error), param=names.get(error.about, error.about) or None, code=code) from None
    except LmkinError as error:
        raise Refusal(400, str(error)) from None


def _options(body: Body) -> dict[str, Any]:
    options = body.model_dump(include=set(SAMPLING_OPTIONS), exclude_none=True)
    options["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
    return options | {"top_k": 0} if body.top_k == -1 else options
