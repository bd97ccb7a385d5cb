"""Upload limits and load shedding. Serve's proxy buffers request bodies without limit, so these run there too."""

import asyncio

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_REQUEST_BYTES = 100 * 2**20
MAX_REQUEST_IMAGES = 32
RETRY_AFTER_SECONDS = 1
RETRY_AFTER_HEADERS = {"Retry-After": str(RETRY_AFTER_SECONDS)}
OVERLOAD_MESSAGE = "The server is overloaded. Try again shortly."

_MAX_IN_FLIGHT_BYTES = 3 * MAX_REQUEST_BYTES
_RECEIVE_TIMEOUT_SECONDS = 30
_TOO_LARGE_MESSAGE = f"The upload is larger than the limit of {MAX_REQUEST_BYTES // 2**20} MiB."
_TIMEOUT_MESSAGE = f"The upload timed out: no data was received for {_RECEIVE_TIMEOUT_SECONDS} s."


class BodyLimitMiddleware:
    """Limits the size of each body, and the total of all bodies from their first byte until their response."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._in_flight_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        received_bytes = 0
        is_body_complete = False
        is_response_started = False
        is_rejected = False

        async def reject_request(status: int, detail: str) -> Message:
            nonlocal is_rejected, received_bytes
            self._in_flight_bytes -= received_bytes  # immediately, or concurrent uploads would be rejected too
            received_bytes = 0
            if not is_response_started:
                is_rejected = True
                await _create_error_response(status, detail)(scope, receive, send)
            return {"type": "http.disconnect"}

        async def receive_within_limits() -> Message:
            nonlocal received_bytes, is_body_complete
            if is_rejected:
                return {"type": "http.disconnect"}
            try:
                async with asyncio.timeout(None if is_body_complete else _RECEIVE_TIMEOUT_SECONDS):
                    message = await receive()
            except TimeoutError:
                return await reject_request(408, _TIMEOUT_MESSAGE)
            chunk_bytes = len(message.get("body", b""))
            is_body_complete = not message.get("more_body")
            received_bytes += chunk_bytes
            self._in_flight_bytes += chunk_bytes
            if received_bytes > MAX_REQUEST_BYTES:  # a chunked upload declares no length
                return await reject_request(413, _TOO_LARGE_MESSAGE)
            if chunk_bytes and self._in_flight_bytes > _MAX_IN_FLIGHT_BYTES:
                return await reject_request(503, OVERLOAD_MESSAGE)
            return message

        async def send_unless_rejected(message: Message) -> None:
            nonlocal is_response_started
            if not is_rejected:
                is_response_started = True
                await send(message)

        content_length = int(Headers(scope=scope).get("content-length", 0))
        if content_length > MAX_REQUEST_BYTES:
            await reject_request(413, _TOO_LARGE_MESSAGE)
        elif content_length and self._in_flight_bytes + content_length > _MAX_IN_FLIGHT_BYTES:
            await reject_request(503, OVERLOAD_MESSAGE)
        else:
            try:
                await self._app(scope, receive_within_limits, send_unless_rejected)
            finally:
                self._in_flight_bytes -= received_bytes
        return None


class LoadSheddingMiddleware:
    """After an overload response, rejects POST requests to that path until one succeeds or Retry-After has elapsed.

    A rejection by the gateway costs ten times as much, so under overload rejections would queue and starve the models.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._overloaded_paths: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        path = scope["path"]
        overload_response = _create_error_response(503, OVERLOAD_MESSAGE)
        if path in self._overloaded_paths:
            return await overload_response(scope, receive, send)

        async def send_and_track_overload(message: Message) -> None:
            if message.get("status") == 200:
                self._overloaded_paths.discard(path)
            elif message.get("body") == overload_response.body:  # excludes the 503 of another application
                self._overloaded_paths.add(path)
                asyncio.get_running_loop().call_later(RETRY_AFTER_SECONDS, self._overloaded_paths.discard, path)
            await send(message)

        return await self._app(scope, receive, send_and_track_overload)


def for_proxy() -> list[Middleware]:
    """Return the proxy's middleware. The last is outermost, so rejecting a large upload does not shed small ones."""
    return [Middleware(LoadSheddingMiddleware), Middleware(BodyLimitMiddleware)]


def _create_error_response(status: int, detail: str) -> JSONResponse:
    return JSONResponse({"error": detail}, status, RETRY_AFTER_HEADERS if status == 503 else None)
