"""What keeps other sites out, and requests small."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from opcost.web.asking import RefusedError

# Any port, since a tunnel may change it.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_HEADERS = {
    # The reports' charts and bars carry their colours and widths inline.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; connect-src 'self'; img-src 'self';"
        " base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def refusal_response(_request: Request, error: Exception) -> Response:
    assert isinstance(error, RefusedError)
    return JSONResponse(error.refusal.model_dump(), error.status)


async def guard(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    """Another site can make a browser call this machine, under its own name too if it points that here."""
    host = request.headers.get("host", "")
    if not _OWN_HOST.fullmatch(host):
        return refusal_response(request, RefusedError("this server answers only as localhost.", status=403))
    if request.headers.get("origin", f"http://{host}") != f"http://{host}":
        return refusal_response(request, RefusedError("this server answers no other site's pages.", status=403))
    response = await call_next(request)
    response.headers.update(_HEADERS)
    return response


async def read_body(request: Request, most_bytes: int) -> bytes:
    too_large = RefusedError(f"it is over the limit of {most_bytes / 2**20:g} MiB. Use the command line.", status=413)
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most_bytes:
            raise too_large
    return bytes(body)
