"""The routes."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from lmkin.generation.model import TextModel
from lmkin.generation.pipeline import Answer
from lmkin.serving.orders import chat_answers, completion_answers
from lmkin.serving.protocol import MAX_BODY_BYTES, ChatBody, CompletionBody, Refusal, parse
from lmkin.serving.responses import ChatResponder, CompletionResponder, Json, Responder
from lmkin.serving.worker import Job, Worker


def build_app(models: Mapping[str, TextModel], worker: Worker, api_key: str | None) -> FastAPI:
    """The first of `models` answers a request that names none."""
    started = int(time.time())
    watchers: set[asyncio.Task[None]] = set()

    async def check_key(http: Request) -> None:
        scheme, _, given = http.headers.get("authorization", "").partition(" ")
        matches = api_key is None or hmac.compare_digest(given.strip().encode("latin-1"), api_key.encode())
        if not matches or (api_key and scheme.lower() != "bearer"):
            raise Refusal(401, "Send the server's key as `Authorization: Bearer KEY`.", code="invalid_api_key")

    def find(name: str | None) -> str:
        if name is not None and name not in models:
            message = f"There is no model {name[:100]!r} here. /v1/models lists those that are."
            raise Refusal(404, message, param="model", code="model_not_found")
        return name or next(iter(models))

    def describe(name: str) -> Json:
        length = models[name].context_length
        return {"id": name, "object": "model", "created": started, "owned_by": "lmkin", "max_model_len": length}

    async def watch(http: Request, job: Job) -> None:
        """The server reports a disconnection when the client leaves, and also when the response is complete."""
        try:
            while (await http.receive())["type"] != "http.disconnect":
                pass
        finally:
            worker.close(job)

    async def respond(
        http: Request, request: Any, places: int, order: Callable[..., list[Answer]], shape: type[Responder]
    ) -> Response:
        name = find(request.model)
        job = worker.open(places)
        watchers.add(watcher := asyncio.create_task(watch(http, job)))
        watcher.add_done_callback(watchers.discard)
        answers = await run_in_threadpool(order, request, models[name])
        worker.start(job, answers)
        responder = shape(request, name, models[name], [answer.reply for answer in answers])
        if request.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_events(job, responder), media_type="text/event-stream", headers=headers)
        async for _ in job.news():
            pass
        return await run_in_threadpool(lambda: JSONResponse(responder.whole()))

    routes = APIRouter(prefix="/v1", dependencies=[Depends(check_key)])

    @routes.get("/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [describe(name) for name in models]})

    @routes.get("/models/{name:path}")
    async def show_model(name: str) -> Response:
        return JSONResponse(describe(find(name)))

    @routes.post("/chat/completions")
    async def chat(http: Request) -> Response:
        request = parse(ChatBody, await _body(http))
        return await respond(http, request, request.n, chat_answers, ChatResponder)

    @routes.post("/completions")
    async def complete(http: Request) -> Response:
        request = parse(CompletionBody, await _body(http))
        return await respond(http, request, request.n * len(request.prompt), completion_answers, CompletionResponder)

    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys((Refusal, HTTPException, Exception), _refuse))
    app.include_router(routes)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    return app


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


async def _events(job: Job, responder: Responder) -> AsyncIterator[str]:
    def as_events(chunks: Iterable[Json]) -> str:
        return "".join(f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n" for chunk in chunks)

    yield as_events(responder.first_chunks())
    try:
        async for news in job.news():
            yield as_events(chunk for index, progress in news for chunk in responder.chunks(index, progress))
    except Refusal as refusal:
        yield as_events([refusal.body])
    else:
        yield as_events(responder.last_chunks()) + "data: [DONE]\n\n"


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}: {http.method} {http.url.path[:100]}")
    if not isinstance(error, Refusal):
        error = Refusal(500, f"The server failed: {type(error).__name__}.")
    return JSONResponse(error.body, error.status, {"Retry-After": "1"} if error.status == 503 else None)
