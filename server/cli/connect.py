"""`mlx-fill connect`: print the settings that point a client at the server. It edits no file."""

import argparse
import os
import sys
from urllib.parse import urlsplit

import httpx
from pydantic import BaseModel, Field, ValidationError

from mlx_fill.configs.errors import UserError
from mlx_fill.server.cli.client_settings import CLIENTS, KEY_VARIABLE, Address

WAIT_SECONDS = 2  # A server that is still loading its model accepts the connection and says nothing.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("client", choices=CLIENTS, metavar="CLIENT", help=", ".join(CLIENTS))
    parser.add_argument("--url", default="http://127.0.0.1:8080/v1", help="the server (default: %(default)s)")
    parser.add_argument(
        "--context-tokens",
        type=int,
        metavar="N",
        help="the model's context, so that an agent compacts in time (default: ask the server)",
    )
    parser.add_argument(
        "--with-key",
        action="store_true",
        help=f"make the client send the key in ${KEY_VARIABLE} (default: when that is set)",
    )


def run(args: argparse.Namespace) -> None:
    client, root, context = CLIENTS[args.client], _root(args.url), args.context_tokens
    if context is not None and context < 4:
        raise UserError(f"--context-tokens {context} is too small for any prompt.")
    key = os.environ.get(KEY_VARIABLE)
    if opening := client.first_prompt_tokens:
        context = context or _ask_context(root, key)
        # A quarter more is the least that holds a task and a reply.
        if context and context < opening * 1.25:
            _warn(
                f"A context of {context} tokens is too small for {args.client}, whose first prompt alone "
                f"takes about {opening}. Serve a model with a longer context, or raise --memory-gb if the "
                "memory is what limits it."
            )
    print(client.settings(Address(root, context, args.with_key or bool(key))))


class _Model(BaseModel):
    max_model_len: int = Field(gt=0)


class _Models(BaseModel):
    data: list[object] = Field(min_length=1)


def _ask_context(root: str, key: str | None) -> int | None:
    """That of the first model listed, which answers to any name."""
    headers = {b"authorization": b"Bearer " + os.fsencode(key)} if key else {}
    try:
        response = httpx.get(f"{root}/v1/models", headers=headers, timeout=WAIT_SECONDS, trust_env=False)
        response.raise_for_status()
        return _Model.model_validate(_Models.model_validate_json(response.content).data[0]).max_model_len
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        cause = f"it wants its key in ${KEY_VARIABLE}" if status == 401 else f"status {status}"
    except ValidationError:
        cause = "its list of models has none"
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        cause = type(error).__name__  # The message could quote the key.
    _warn(f"{root} did not tell its context ({cause}). Ask again once it serves, or give --context-tokens.")
    return None


def _warn(message: str) -> None:
    """Not on standard output, which goes into a file or a shell."""
    print(f"mlx-fill: warning: {message}", file=sys.stderr)


def _root(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise UserError(f"--url {url!r} is not a URL: {error}") from None
    if parts.scheme not in ("http", "https") or not parts.hostname or not url.isprintable():
        raise UserError(f"--url {url!r} must look like http://127.0.0.1:8080/v1.")
    return url.rstrip("/").removesuffix("/v1")
