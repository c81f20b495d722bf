"""From a request's bytes to its validated body, within the limits."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import accumulate
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlx_fill.configs.complaints import complaint
from mlx_fill.parsers.strict_json import strict_json
from mlx_fill.server.api.http.api_error import ApiError
from mlx_fill.server.api.http.limits import LIMITS, enforce

AnyShape = TypeVar("AnyShape", bound=BaseModel)

NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b'[]{}"')
SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
SURROGATE = re.compile("[\ud800-\udfff]")
# Base64 in a data: URL, or under a key that a dialect has for it. Some encoders escape its / and +.
ATTACHMENT = re.compile(rb'(?:;base64,|"(?:data|file_data|result)": ?")([A-Za-z0-9+/=\\]{256,}+)')
LINGER_SECONDS = 5  # A refused client that is silent for this long has stopped sending.


class BodyReader:
    """Parsing a body takes several times its size, so only a few large ones are held at once."""

    def __init__(self) -> None:
        self._large = asyncio.Semaphore(LIMITS.large_bodies)

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """Parse the body inside the block, and do not keep it. Raises `ApiError`."""
        if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
            raise ApiError(
                415, f"Content-Encoding {encoding!r:.40} is not supported: send the body as it is."
            )
        async with AsyncExitStack() as held:
            try:
                async with asyncio.timeout(LIMITS.body_seconds):
                    data = await self._receive(request, held)
            except TimeoutError:
                limit = f"the limit 'body_seconds' of {LIMITS.body_seconds}"
                raise ApiError(408, f"The body took over {limit}.") from None
            except ClientDisconnect:
                raise ApiError(400, "The connection closed before the body's end.") from None
            yield data

    async def _receive(self, request: Request, held: AsyncExitStack) -> bytes:
        _enforce_size("body_bytes", int(request.headers.get("content-length", 0)))
        data = bytearray()
        async for chunk in request.stream():
            if len(data) <= LIMITS.text_bytes < len(data) + len(chunk):
                await held.enter_async_context(self._large)
            data += chunk
            _enforce_size("body_bytes", len(data))
        return bytes(data)


def _enforce_size(limit: str, size: int) -> None:
    try:
        enforce(limit, size)
    except ValueError as error:
        raise ApiError(413, f"The body is too large: {error}.", code="request_too_large") from None


def _enforce_text_size(data: bytes) -> None:
    """A history of screenshots is large and costs the model nothing. As much text could never fit."""
    if len(data) > LIMITS.text_bytes:
        attached = sum(match.end() - match.start(1) for match in ATTACHMENT.finditer(data))
        _enforce_size("text_bytes", len(data) - attached)


class DiscardUnreadBody:
    """Keeps a refused request's connection open until the rest of its body has arrived.

    Closing a socket with unread data resets it. A client that sends everything before it reads, as urllib
    does, would see a broken pipe and never the refusal.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        deadline = asyncio.get_running_loop().time() + LIMITS.body_seconds
        unread, refused = True, False

        async def read() -> Message:
            nonlocal unread
            message = await receive()
            unread = message.get("more_body", False)
            return message

        async def write(message: Message) -> None:
            nonlocal refused
            if message["type"] == "http.response.start":
                refused = message["status"] >= 400
            elif refused and unread and not message.get("more_body"):
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        while unread:
                            await asyncio.wait_for(read(), LINGER_SECONDS)
                message = {"type": "http.response.body"}
            await send(message)

        await self._app(scope, read, write)


def validate(model: type[AnyShape], data: bytes) -> AnyShape:
    _enforce_text_size(data)
    try:
        enforce("commas_and_brackets", sum(map(data.count, (b",", b"[", b"{"))))
        value = parse_json(data)
    except ValueError as error:
        raise ApiError(400, f"The body cannot be read as JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ApiError(400, "The body must be a JSON object.")
    try:
        return model.model_validate(value)
    except ValidationError as error:
        param, rule = complaint(error)
        raise ApiError(400, f"{param}: {rule}", param) from None


def parse_json(data: bytes) -> Any:
    """Strict JSON, in which half a surrogate pair becomes U+FFFD. Raises `ValueError`."""
    brackets = _brackets(data)
    enforce("nesting", max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0))
    enforce("objects", brackets.count(b"{"))
    value = strict_json(data.decode("utf-8-sig"))
    if SURROGATE_ESCAPE.search(data):
        # JavaScript clients cut text in the middle of a pair, and no tokenizer takes the half.
        mended, halves = SURROGATE.subn("\ufffd", json.dumps(value, ensure_ascii=False))
        return json.loads(mended) if halves else value
    return value


def _brackets(data: bytes) -> bytes:
    """Those outside strings. Bytes methods find them many times faster than a walk over the values."""
    most = 2 * LIMITS.commas_and_brackets
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, NOT_BRACKETS)
    # Dropping adjacent quotes keeps every bracket on its side, and leaves few pieces to split.
    pieces = marks.replace(b'""', b"").split(b'"', most)
    outside_strings = pieces[::2]
    return b"".join(outside_strings)[:most]
