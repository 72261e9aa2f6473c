"""What a request must pass before anything reads it: its Host, its token and its size."""

import asyncio
import hmac
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MOST_BYTES, MOST_AT_ONCE, _SECONDS_TO_SEND = 1 << 20, 256, 10
_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; base-uri 'none'; frame-ancestors 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-cache"),
]


class _Refusal(Exception):
    """Its arguments are the status and the reason."""


class Guard:
    def __init__(self, app: ASGIApp, hosts: Sequence[str], token: str) -> None:
        self._app, self._token, self._in_progress = app, token.encode(), 0
        self._hosts = {"localhost", "127.0.0.1", "::1", *(_host(h) or h.lower() for h in hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        async def replayed() -> Message:
            return unread.pop() if unread else await receive()

        try:
            self._check(scope)
            self._in_progress += 1
            try:
                unread = [{"type": "http.request", "body": await _body(receive)}]
                await self._app(scope, replayed, with_headers)
            finally:
                self._in_progress -= 1
        except _Refusal as refusal:
            status, reason = refusal.args
            headers = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}.get(status)
            await JSONResponse({"detail": reason}, status, headers)(scope, receive, with_headers)

    def _check(self, scope: Scope) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        # Another site can point a name of its own at this address, but cannot be the address.
        if _host(headers.get("host", "")) not in {*self._hosts, scope["server"][0]}:
            raise _Refusal(403, "that Host is not this server's: add it to --allowed_hosts")
        is_public = path in ("/", "/docs", "/openapi.json", "/api/health")
        if self._token and not (is_public or path.startswith("/static/")):
            scheme, _, token = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(token.encode(), self._token):
                raise _Refusal(401, "give the server's token, as Authorization: Bearer TOKEN")
        _require_small(int(headers.get("content-length", 0)))
        if self._in_progress >= MOST_AT_ONCE:
            raise _Refusal(503, f"{MOST_AT_ONCE} requests are waiting already: try again")


def _host(header: str) -> str | None:
    with suppress(ValueError):
        return urlsplit(f"//{header}").hostname
    return None


def _require_small(size: int) -> None:
    if size > MOST_BYTES:
        raise _Refusal(413, f"a request may have {MOST_BYTES:,} bytes")


async def _body(receive: Receive) -> bytes:
    body, has_more = bytearray(), True
    try:
        async with asyncio.timeout(_SECONDS_TO_SEND):
            while has_more:
                message = await receive()
                body += message.get("body", b"")
                has_more = message.get("more_body", False)
                _require_small(len(body))
    except TimeoutError:
        raise _Refusal(408, f"a request must arrive within {_SECONDS_TO_SEND} s") from None
    return bytes(body)
