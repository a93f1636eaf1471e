"""Holding a reply to its request's schema or tools, token by token, with llguidance."""

import json
import re
import threading
from collections.abc import Collection, Sequence

import numpy as np
from llguidance import LLMatcher

from lmkin.errors import UsageError
from lmkin.generation.grammar import LIMITS, complaint, json_grammar, reply_grammar
from lmkin.generation.model import TextModel
from lmkin.generation.request import Request, RequestError
from lmkin.generation.vocabulary import Vocabulary, vocabulary_of
from lmkin.text.formats import ReplyFormat
from lmkin.text.reply_parts import ToolCall

MAX_DIGITS = 40
_KEPT_GRAMMARS = 32
_NUMBER = re.compile(rb"(?:^|[\s:=,>\[])-?([0-9][0-9.]*)(?:[eE][+-]?([0-9]*))?\Z")
_keeping = threading.Lock()


class GrammarConstraint:
    """A `Constraint`. Making one may take a second for a large schema, during which other threads go on."""

    def __init__(
        self, model: TextModel, request: Request, form: ReplyFormat, stage: str, stop_ids: Collection[int]
    ) -> None:
        about = "tools" if request.json_schema is None or request.must_call else "json_schema"
        if request.is_bound and request.messages and request.messages[-1].get("role") == "assistant":
            raise RequestError("A message that is continued cannot be held to a schema or to calls.", about)
        ids = {text: model.tokenizer.backend_tokenizer.token_to_id(text) for text in form.controls}
        markup = {ids[text]: text for text in sorted(ids) if ids[text] is not None and ids[text] < model.vocabulary}
        try:
            self._vocabulary = vocabulary = vocabulary_of(model.tokenizer, model.vocabulary, markup)
            self._matcher = _compiled(vocabulary, request, form, stage).deep_copy()
        except RequestError:
            raise
        except UsageError as error:
            raise RequestError(str(error), about) from None
        self._stop_ids = sorted(token for token in stop_ids if 0 <= token < model.vocabulary)
        self._is_bound, self._call_head = request.is_bound, form.calls.call.encode() if form.calls else b""
        self._forced: list[int] | None = None
        self._tail, self._functions = b"", request.functions
        self.is_met = False
        """A stop token has come where the reply may end, or nothing more may come."""

    def forced(self) -> Sequence[int]:
        if self._forced is None:
            self._forced = self._matcher.compute_ff_tokens()
        return self._forced

    def allowed(self, size: int) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        mask = np.unpackbits(bits, count=size, bitorder="little").view(bool)
        mask[self._vocabulary.eos_token_id :] = False
        if self._tail and self._tail[-1] in b"0123456789.eE+-":
            self._shorten_number(mask)
        mask[self._stop_ids] = self._matcher.is_accepting()
        return mask

    def ending(self, logits: np.ndarray) -> int | None:
        """Or else it would be pressed into call after call. One that only skips a marker does want another."""
        if not (self._stop_ids and self._matcher.is_accepting() and (self._is_bound or self._matcher.get_captures())):
            return None
        wanted = min(int(logits.argmax()), self._vocabulary.eos_token_id)
        text = self._vocabulary.tokens[wanted].strip()
        begins_call = bool(text) and not text[:1].isalnum() and text in self._call_head
        return None if begins_call or self.allowed(len(logits))[int(logits.argmax())] else self._stop_ids[0]

    def likely(self) -> Sequence[int]:
        """Bytes that must come are no forced token where a longer one could begin with them. Mostly it does not."""
        text, ids = self._matcher.compute_ff_bytes(), self._vocabulary.ids
        if text == b" ":  # That is a token before a number, if anywhere.
            is_apart = b" 1" not in ids and self._matcher.validate_tokens([ids[b" "], ids[b"1"]]) == 2
            return [ids[text]] if is_apart else []
        return [ids[text]] if text and text in ids else []

    def add(self, token: int) -> None:
        if token in self._stop_ids:
            self.is_met = self._matcher.is_accepting()
            return
        self._matcher.consume_token(token)
        self._check()
        self._forced = self._forced[1:] or None if self._forced else None
        self._tail = (self._tail + self._vocabulary.tokens[token])[-2 * MAX_DIGITS :]
        self.is_met = self._matcher.is_stopped()

    def fault_in(self, call: ToolCall) -> str:
        """The reader of replies also takes calls in spellings that the grammar does not see coming."""
        function = self._functions.get(call.name, {})
        if not function.get("strict") or self._matcher.get_captures():
            return ""
        schema, given = function.get("parameters") or {}, json.loads(call.arguments)
        in_order = {name: given[name] for name in (*schema.get("properties", ()), *given) if name in given}
        matcher = LLMatcher(self._vocabulary.for_llguidance, json_grammar(schema), log_level=0, limits=LIMITS)
        ids = self._vocabulary.for_llguidance.greedy_tokenize(json.dumps(in_order, ensure_ascii=False))
        if matcher.consume_tokens(ids) and matcher.is_accepting():
            return ""
        return f"The model called {call.name!r} in a spelling of its own, with arguments that do not fit. Ask again."

    def _shorten_number(self, mask: np.ndarray) -> None:
        """JSON lets a number run on, and past what a double holds. Where a quote may come, it is text."""
        if (number := _NUMBER.search(self._tail)) is None or mask[self._vocabulary.ids[b'"']]:
            return
        left = MAX_DIGITS - len(number[1]) if number[2] is None else 2 - len(number[2])
        if left < self._vocabulary.most_digits:
            digits = self._vocabulary.leading_digits[: len(mask)]
            shorter = mask[: len(digits)] & (digits <= max(left, 0))
            if shorter.any() or self._matcher.is_accepting():
                mask[: len(digits)] = shorter

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(complaint(self._matcher.get_error()))


def _compiled(vocabulary: Vocabulary, request: Request, form: ReplyFormat, stage: str) -> LLMatcher:
    """Owners share none, since the time that it takes would tell one of another's schema."""
    try:
        demands = json.dumps([request.json_schema, request.tools, request.must_call, request.one_call], default=repr)
    except (TypeError, ValueError, RecursionError):
        raise UsageError("The schema is not JSON, or is nested too deeply.") from None
    key, kept = (request.owner, f"{demands} {form} {stage}"), vocabulary.matchers
    if (matcher := kept.get(key)) is None:
        matcher = LLMatcher(vocabulary.for_llguidance, reply_grammar(request, form, stage), log_level=0, limits=LIMITS)
        if matcher.is_error():
            raise UsageError(complaint(matcher.get_error()))
    with _keeping:
        kept[key] = kept.pop(key, matcher)
        if len(kept) > _KEPT_GRAMMARS:
            del kept[next(iter(kept))]
    return matcher
