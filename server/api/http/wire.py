"""JSON as it goes out: bodies, stream events and ids."""

import json
import secrets
from collections.abc import Iterable
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]

# ASCII only, because some clients also split a stream's lines at U+2028 and U+0085.
dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def json_response(body: Json, status: int = 200) -> Response:
    return Response(dumps(body), status, media_type="application/json")


def server_sent(frames: Iterable[Json], named: bool) -> bytes:
    if named:
        return "".join(f"event: {frame['type']}\ndata: {dumps(frame)}\n\n" for frame in frames).encode()
    return "".join(f"data: {dumps(frame)}\n\n" for frame in frames).encode()


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
