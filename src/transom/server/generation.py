"""The response to a request for text: it joins the queue, and leaves it as soon as its client does."""

import asyncio
import secrets
import time
from collections.abc import Mapping

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from transom.engine import Request, Update
from transom.server.choices import Choice, Object, join_updates
from transom.server.errors import ApiError, json_response, to_json
from transom.server.schemas import ChatBody, GenerationBody
from transom.server.worker import Job, Worker

HEARTBEAT_SECONDS = 15  # proxies close a stream that is silent for as long as a long prompt takes

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Generation(Response):
    def __init__(self, worker: Worker, model: str, body: GenerationBody, choices: Mapping[Request, Choice]) -> None:
        super().__init__()
        self._worker, self._choices = worker, choices
        self._n, self._streamed, self._with_usage = body.n, body.stream, body.stream_options.include_usage
        prefix, kind = "cmpl", "text_completion"
        if isinstance(body, ChatBody):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._worker.submit(list(self._choices))
        watcher = asyncio.create_task(self._watch(job, receive))
        try:
            if self._streamed:
                await self._stream(job, send)
            elif updates := await self._collect(job):
                response = await asyncio.to_thread(self._whole, updates)
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._worker.cancel(job)

    async def _watch(self, job: Job, receive: Receive) -> None:
        while job.unfinished:
            try:
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    if (await receive())["type"] == "http.disconnect":
                        self._worker.cancel(job)
            except TimeoutError:
                job.news.set()

    async def _collect(self, job: Job) -> list[Update]:
        """Every update, or none if the client left."""
        updates: list[Update] = []
        while job.unfinished:
            updates += await job.take()
        return updates if sum(bool(update.finish_reason) for update in updates) == len(self._choices) else []

    def _whole(self, updates: list[Update]) -> Response:
        grouped: dict[Request, list[Update]] = {request: [] for request in self._choices}
        for update in updates:
            grouped[update.request].append(update)
        choices = [choice.whole(join_updates(grouped[request])) for request, choice in self._choices.items()]
        return json_response({**self._head, "choices": choices, "usage": self._usage()})

    async def _stream(self, job: Job, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while job.unfinished or job.news.is_set():
                if not (updates := await job.take()):
                    await write(": waiting\n\n")
                elif any(update.prompt_logprobs for update in updates):  # as long as the prompt
                    await write(await asyncio.to_thread(self._events, updates))
                elif events := self._events(updates):
                    await write(events)
            last = _event({**self._head, "choices": [], "usage": self._usage()}) if self._with_usage else ""
        except ApiError as error:
            last = _event(error.body)
        await write(last + "data: [DONE]\n\n", more=False)

    def _events(self, updates: list[Update]) -> str:
        head = self._head | {"usage": None} if self._with_usage else self._head
        chunks = [chunk for update in updates for chunk in self._choices[update.request].chunks(update)]
        return "".join([_event({**head, "choices": [chunk]}) for chunk in chunks])

    def _usage(self) -> Object:
        prompts = list(self._choices)[:: self._n]  # a prompt counts once, however many replies it has
        read = sum(request.prompt_tokens for request in prompts)
        written = sum(request.output_tokens for request in self._choices)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens for request in prompts)},
        }


def _event(data: Object) -> str:
    return f"data: {to_json(data)}\n\n"
