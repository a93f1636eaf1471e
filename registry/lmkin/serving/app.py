"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from lmkin.generation.model import TextModel
from lmkin.generation.pipeline import Answer
from lmkin.serving import orders
from lmkin.serving.access import Access
from lmkin.serving.protocol import MAX_BODY_BYTES, NOTHING_STORED, Body, Json, Refusal, Responder, as_json
from lmkin.serving.protocols.chat_completions import ChatBody, ChatResponder
from lmkin.serving.protocols.completions import CompletionBody, CompletionResponder
from lmkin.serving.protocols.messages import MessagesBody, MessagesResponder
from lmkin.serving.protocols.responses import ResponsesBody, ResponsesResponder
from lmkin.serving.reading import parse
from lmkin.serving.worker import Job, News, Worker

PROTOCOLS: Mapping[str, tuple[type[Body], type[Responder]]] = {
    "/v1/chat/completions": (ChatBody, ChatResponder),
    "/v1/completions": (CompletionBody, CompletionResponder),
    "/v1/responses": (ResponsesBody, ResponsesResponder),
    "/v1/messages": (MessagesBody, MessagesResponder),
}
SILENCE_SECONDS = 10.0

_COUNTERS: Mapping[str, type[Body]] = {
    "/v1/messages/count_tokens": MessagesBody,
    "/v1/responses/input_tokens": ResponsesBody,
}
_NOT_OFFERED = {
    "/v1/embeddings": "this server writes text, and offers no embeddings",
    "/v1/images": "this server writes text, and makes no images",
    "/v1/audio": "this server writes text, and neither reads nor makes audio",
    **dict.fromkeys(("/v1/responses/", "/v1/conversations", "/v1/files"), NOTHING_STORED),
}
_LARGE_BODY_BYTES = 2**18

_Result = TypeVar("_Result")


def build_app(models: Mapping[str, TextModel], worker: Worker, access: Access) -> ASGIApp:
    """The first of `models` answers a request that names none."""
    site = _Site(models, worker, access)
    routes = [
        *(Route(path, partial(site.answer, *protocol), methods=["POST"]) for path, protocol in PROTOCOLS.items()),
        *(Route(path, partial(site.count, kind), methods=["POST"]) for path, kind in _COUNTERS.items()),
        Route("/v1/models", site.list_models),
        Route("/v1/models/{name:path}", site.show_model),
        Route("/health", site.health),
    ]
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys((Refusal, HTTPException, Exception), _refuse))
    for_pages = CORSMiddleware(app, access.origins, ["GET", "POST"], ["*"], allow_private_network=True)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope)
        serve: ASGIApp = for_pages if access.origins else app
        try:
            access.check_page(http.headers)
        except Refusal as refusal:
            serve = await _refuse(http, refusal)
        await serve(scope, receive, send)

    return guarded


class _Site:
    def __init__(self, models: Mapping[str, TextModel], worker: Worker, access: Access) -> None:
        self._models, self._worker, self._access, self._started = models, worker, access, int(time.time())
        self._watchers: set[asyncio.Task[None]] = set()
        self._large_body = asyncio.Lock()

    async def health(self, http: Request) -> Response:
        return _json({"status": "ok"})

    async def list_models(self, http: Request) -> Response:
        self._access.key_of(http.headers)
        names = [*self._models]
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return _json({"object": "list", "data": [*map(self._describe, names)], **page})

    async def show_model(self, http: Request) -> Response:
        self._access.key_of(http.headers)
        return _json(self._describe(self._find(http.path_params["name"])))

    async def count(self, kind: type[Body], http: Request) -> Response:
        self._access.key_of(http.headers)
        count = await self._prepared(http, kind, lambda body, name: orders.count_tokens(body, self._models[name]))
        return _json({"input_tokens": count} | ({} if kind is MessagesBody else {"object": "response.input_tokens"}))

    async def answer(self, kind: type[Body], shape: type[Responder], http: Request) -> Response:
        key = self._access.key_of(http.headers)
        self._worker.check_room(1)

        def order(body: Body, name: str) -> tuple[Body, list[Answer], Responder]:
            answers = orders.answers(body, self._models[name], key)
            return body, answers, shape(body, name, self._models[name], [answer.reply for answer in answers])

        body, answers, responder = await self._prepared(http, kind, order)
        job = self._worker.start(answers)
        self._watchers.add(watcher := asyncio.create_task(self._watch(http, job)))
        watcher.add_done_callback(self._watchers.discard)
        if body.stream:
            job.nudge(SILENCE_SECONDS / 5)
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_events(job, responder), media_type="text/event-stream", headers=headers)
        async for _ in job.news():
            pass
        return await run_in_threadpool(lambda: _json(responder.whole()))

    async def _prepared(self, http: Request, kind: type[Body], prepare: Callable[[Body, str], _Result]) -> _Result:
        """Off the event loop. Large bodies take turns, so that a crowd of them needs no more memory than one."""

        def work() -> _Result:
            body = parse(kind, text)
            return prepare(body, self._find(body.model))

        if len(text := await _body(http)) < _LARGE_BODY_BYTES:
            return await run_in_threadpool(work)
        async with self._large_body:
            return await run_in_threadpool(work)

    async def _watch(self, http: Request, job: Job) -> None:
        """The server reports a disconnection when the client leaves, and also when the response is complete."""
        try:
            while (await http.receive())["type"] != "http.disconnect":
                pass
        finally:
            self._worker.close(job)

    def _find(self, name: str | None) -> str:
        if name is not None and name not in self._models:
            message = f"There is no model {name[:100]!r} here. Ask for {' or '.join(map(repr, self._models))}."
            raise Refusal(404, message, param="model", code="model_not_found")
        return name or next(iter(self._models))

    def _describe(self, name: str) -> Json:
        """With OpenAI's fields and then Anthropic's, which share the route."""
        length, when = self._models[name].context_length, datetime.fromtimestamp(self._started, UTC)
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "lmkin",
            "max_model_len": length,
            "type": "model",
            "display_name": name,
            "created_at": when,
            "lifecycle": "active",
            "max_input_tokens": length,
        }


async def _body(http: Request) -> bytes:
    too_large = Refusal(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", code="request_too_large")
    if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for part in http.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise Refusal(499, "The client has left.") from None
    return bytes(body)


async def _events(job: Job, responder: Responder) -> AsyncIterator[bytes]:
    def events_of(news: list[News]) -> bytes:
        return b"".join(event for index, progress in news for event in responder.events(index, progress))

    yield b"".join(responder.opening())
    last_sent = time.monotonic()
    try:
        async for news in job.news():
            events = await run_in_threadpool(events_of, news) if responder.slow else events_of(news)
            if events or time.monotonic() - last_sent >= SILENCE_SECONDS:
                yield events or responder.sign_of_life()
                last_sent = time.monotonic()
    except Refusal as refusal:
        yield b"".join(responder.failure(refusal))
    else:
        yield b"".join(responder.closing())


async def _refuse(http: Request, error: Exception) -> Response:
    path = http.scope["path"]
    if isinstance(error, HTTPException):
        offered = f"the routes are POST {', '.join(PROTOCOLS)}, and GET /v1/models and /health"
        why = next((why for start, why in _NOT_OFFERED.items() if path.startswith(start)), offered)
        error = Refusal(error.status_code, f"There is no {http.method} {path[:100]}: {why}.")
    if not isinstance(error, Refusal):
        error = Refusal(500, f"The server failed: {type(error).__name__}.")
    is_anthropic = path.startswith("/v1/messages") or "anthropic-version" in http.headers
    body = (MessagesResponder if is_anthropic else Responder).error(error)
    return _json(body, error.status, {"Retry-After": "1"} if error.status == 503 else None)


def _json(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(as_json(body), status, headers, "application/json")
