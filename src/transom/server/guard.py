"""What every request passes first: who may ask, how much, and how slowly."""

import asyncio
import hashlib
import hmac
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from transom.server.errors import ApiError, as_api_error, queue_full
from transom.server.settings import Settings

# Names that no outside DNS server can point at this machine.
_LOCAL_HOST = re.compile(r"(([\w-]+\.)*localhost\.?|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.ASCII | re.IGNORECASE)
_BROWSER_RULES = [
    (b"content-security-policy", b"default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings, public_paths: Collection[str]) -> None:
        self._app, self._settings, self._public_paths = app, settings, public_paths
        self._key = _digest(settings.api_key) if settings.api_key else None
        self._open_posts = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client = _Client(receive, send, self._settings)
        post = scope["method"] == "POST"
        self._open_posts += post
        try:
            headers = Headers(scope=scope)
            self._check_browser(headers)
            if scope["path"] not in self._public_paths:
                self._check_key(headers)
            client.check_size(int(headers.get("content-length", 0)))
            if post and self._open_posts > self._settings.max_queue:  # before the body takes any memory
                raise queue_full(self._settings.max_queue)
            await self._app(scope, client.receive, client.send)
        except Exception as error:
            if not client.stalled:
                response = as_api_error(error).response()
                if not client.answered:
                    await response(scope, client.receive, client.send)
        finally:
            self._open_posts -= post

    def _check_browser(self, headers: Headers) -> None:
        """Any web page can make its visitor's browser post here, or point the page's own host name at this machine."""
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if not (self._key or self._settings.allow_no_key or _LOCAL_HOST.fullmatch(host)):
            raise ApiError(403, "Without an API key this server answers only as localhost; start it with --api-key.")
        if origin and origin.partition("://")[2] != host and headers.get("sec-fetch-site") != "same-origin":
            raise ApiError(403, "Pages from other origins may not use this server.")

    def _check_key(self, headers: Headers) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self._key and not (scheme.lower() == "bearer" and hmac.compare_digest(_digest(key.strip()), self._key)):
            raise ApiError(401, "Send this server's API key as 'Authorization: Bearer KEY'.", "invalid_api_key")


class _Client:
    """One request's two directions, with limits on the body's size and on silence."""

    def __init__(self, receive: Receive, send: Send, settings: Settings) -> None:
        self._receive, self._send, self._settings = receive, send, settings
        self._received, self._more_body = 0, True
        self.answered = self.stalled = False

    def check_size(self, size: int) -> None:
        if size > self._settings.max_body_mib << 20:
            limit = self._settings.max_body_mib
            raise ApiError(413, f"The body is over {limit} MiB; send less, or raise --max-body-mib.", "body_too_large")

    async def receive(self) -> Message:
        try:
            async with asyncio.timeout(self._settings.stall_seconds if self._more_body else None):
                message = await self._receive()
        except TimeoutError:
            raise ApiError(408, "The body stopped arriving; send the request again.") from None
        self._more_body = message.get("more_body", False)
        self._received += len(message.get("body", b""))
        self.check_size(self._received)  # a chunked body states no length beforehand
        return message

    async def send(self, message: Message) -> None:
        if not self.answered:
            self.answered = True
            message = {**message, "headers": [*message["headers"], *_BROWSER_RULES]}
        try:
            async with asyncio.timeout(self._settings.stall_seconds):
                await self._send(message)
        except TimeoutError:
            self.stalled = True
            raise


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()  # of one length, so a comparison's time tells nothing
