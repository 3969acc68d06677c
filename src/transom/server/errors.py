"""Failures in OpenAI's error shape. Neither replies nor logs repeat a request's text."""

import json
import logging
import traceback
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from transom.errors import TransomError

log = logging.getLogger("transom.server")

to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode  # ASCII, so lone surrogates are harmless

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


class ApiError(HTTPException):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(status, message, _HEADERS.get(status))
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status_code, self.headers)


def queue_full(limit: int) -> ApiError:
    return ApiError(429, f"The queue of {limit} requests is full; try again shortly.", "queue_full")


def as_api_error(error: BaseException) -> ApiError:
    match error:
        case ApiError():
            return error
        case TransomError():
            return ApiError(400, str(error))
        case RequestValidationError():
            return _invalid_body(error)
        case HTTPException():
            converted = ApiError(error.status_code, error.detail)
            converted.headers = error.headers
            return converted
    # An exception's message may quote a prompt, so only its class and its place are logged.
    log.error("A request failed with %s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(500, f"The request failed with an internal {type(error).__name__}; see the server's log.")


def _invalid_body(error: RequestValidationError) -> ApiError:
    if isinstance(error.body, bytes):
        return ApiError(400, "The body must be JSON, sent with the header 'Content-Type: application/json'.")
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return ApiError(400, f"The body is not JSON: {first['ctx']['error']} at character {first['loc'][1]}.")
    # Between the names and indexes, pydantic lists the branches of unions that it tried.
    path = [
        str(part)[:80] for part in first["loc"][1:] if part not in ("str", "constrained-str") and "[" not in str(part)
    ]
    param = ".".join(path) or None
    if first["type"] == "extra_forbidden":
        return ApiError(400, f"The parameter '{param}' is not supported; remove it.", "unsupported_parameter", param)
    return ApiError(
        400, f"{param or 'The body'}: {first['msg'].removeprefix('Value error, ')}.", "invalid_value", param
    )
