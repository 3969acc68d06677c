"""The routes. Those that are not `async` run on a pool of threads, so tokenising never holds up a stream."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any

import fastapi
from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from transom.engine import Engine, Request
from transom.errors import TransomError
from transom.server.choices import ChatChoice, Choice, Object, TextChoice
from transom.server.errors import ApiError, as_api_error, json_response
from transom.server.generation import Generation
from transom.server.guard import Guard
from transom.server.schemas import MAX_CHOICES, Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from transom.server.settings import Settings
from transom.server.worker import Worker
from transom.text import parse_document, prepare_chat
from transom.text.grammar import grammar_vocabulary

_PAGE = {
    "/": ("index.html", "text/html"),
    "/chat.css": ("chat.css", "text/css"),
    "/chat.js": ("chat.js", "text/javascript"),
}
_RAW_BODY = {
    "requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}
}
_ERRORS: dict[int | str, Object] = {"4XX": {"description": "OpenAI's error object, whose message names the cause"}}


class Routes:
    def __init__(self, engine: Engine, worker: Worker, name: str, settings: Settings) -> None:
        if engine.tokenizer is None:
            raise TransomError(f"{name} has no tokenizer, so it cannot be served; copy its tokenizer files beside it")
        self._engine, self._tokenizer, self._worker, self._name = engine, engine.tokenizer, worker, name
        self._max_choices = min(MAX_CHOICES, settings.max_queue)
        self._card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "transom",
            "max_model_len": engine.config.max_tokens,
        }
        self._document_reader = ThreadPoolExecutor(1)  # a PDF is read in Python, which the engine needs between kernels
        if self._tokenizer.has_chat_format and self._tokenizer.end_token is not None:
            grammar_vocabulary(self._tokenizer)  # building it holds the interpreter, so not while anyone streams

    def chat(self, body: ChatBody) -> Response:
        self._check(body, body.n)
        prompt = prepare_chat(
            self._tokenizer, body.messages, body.tools, body.tool_choice, body.response_format, body.parallel_tool_calls
        )
        choices = {
            self._engine.prepare(prompt.token_ids, body.sampling(index), prompt.constraint()): ChatChoice(index, prompt)
            for index in range(body.n)
        }
        return Generation(self._worker, self._name, body, choices)

    def complete(self, body: CompletionBody) -> Response:
        self._check(body, body.n * len(body.prompts))
        choices: dict[Request, Choice] = {}
        for prompt in body.prompts:
            ids = self._tokenizer.encode(prompt) if prompt and isinstance(prompt, str) else prompt or []
            requests = [self._engine.prepare(ids, body.sampling(index)) for index in range(body.n)]
            text = prompt if isinstance(prompt, str) else self._tokenizer.decode(ids, show_control=True)
            for request in requests:
                choices[request] = TextChoice(len(choices), self._tokenizer, ids, text, body.echo)
        return Generation(self._worker, self._name, body, choices)

    def tokenize(self, body: TokenizeBody) -> Response:
        self._check(body)
        if body.messages:
            tokens = prepare_chat(self._tokenizer, body.messages, body.tools).token_ids
        else:
            tokens = self._tokenizer.encode(body.prompt or "", add_start=body.add_special_tokens)
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": self._card["max_model_len"]})

    def detokenize(self, body: DetokenizeBody) -> Response:
        self._check(body)
        if max(body.tokens, default=0) >= (vocab := self._engine.config.vocab_size):
            raise ApiError(400, f"tokens must be ids below {vocab}.", "invalid_value", "tokens")
        return json_response({"prompt": self._tokenizer.decode(body.tokens, show_control=True)})

    async def extract(self, request: fastapi.Request) -> Response:
        """The text of the UTF-8 or PDF file that is the body."""
        data = await request.body()
        text = await asyncio.get_running_loop().run_in_executor(self._document_reader, parse_document, data)
        return json_response({"text": text})

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, name: str) -> Response:
        self._check(Body(model=name))
        return json_response(self._card)

    async def health(self) -> Response:
        if self._worker.refusal:
            raise ApiError(503, self._worker.refusal.detail)
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _check(self, body: Body, choices: int = 1) -> None:
        if body.model and body.model != self._name:
            remedy = "ask for that, or start the server with --served-name"
            raise ApiError(404, f"This server has only the model '{self._name}'; {remedy}.", "model_not_found", "model")
        if choices > self._max_choices:
            raise ApiError(400, f"n times the number of prompts must be at most {self._max_choices}.", param="n")


def create_app(engine: Engine, worker: Worker, name: str, settings: Settings) -> FastAPI:
    # FastAPI's documentation pages would load scripts from elsewhere.
    app = FastAPI(title="transom", docs_url=None, redoc_url=None, redirect_slashes=False, responses=_ERRORS)
    routes = Routes(engine, worker, name, settings)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.complete)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.post("/tokenize")(routes.tokenize)
    app.post("/detokenize")(routes.detokenize)
    app.post("/extract", openapi_extra=_RAW_BODY)(routes.extract)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    for path, (file, media_type) in _PAGE.items():
        app.add_route(path, _asset(file, media_type))
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refusal)
    app.add_exception_handler(ClientDisconnect, lambda request, error: Response(status_code=400))
    app.add_middleware(Guard, settings=settings, public_paths={*_PAGE, "/health"})
    return app


def _asset(file: str, media_type: str) -> Any:
    content = (files("transom.server") / "page" / file).read_bytes()
    return lambda request: Response(content, media_type=media_type)


async def _refusal(request: fastapi.Request, error: Exception) -> Response:
    return as_api_error(error).response()
