"""`mlx-fill serve`: load a model and answer requests."""

import argparse
import json
import logging
import os
import signal
import sys
from contextlib import closing
from typing import TYPE_CHECKING

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.settings import Settings
from mlx_fill.configs.sources import add_flags, gather
from mlx_fill.server.engine.cluster.launch import launch
from mlx_fill.server.engine.model.blas import load_openblas

if TYPE_CHECKING:
    from mlx_fill.server.engine.cluster.ranks import Leader

_FAILED = "The engine has stopped; the log above says why."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Settings)
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings")


def run(args: argparse.Namespace) -> None:
    settings = gather(Settings, args)
    if settings.hosts:
        launch(settings)
    else:
        serve_here(settings)


def serve_here(settings: Settings, leader: "Leader | None" = None) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("mlx_fill").setLevel(logging.INFO)
    # No exception reaches a loading model, so until the server takes over, Ctrl-C simply ends the process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from mlx_fill.server.api.serving import bind, serve

    with bind(settings) as sock:
        load_openblas()
        from mlx_fill.server.models.startup import start

        with closing(start(settings, leader)) as backend:
            serve(backend, settings, sock, lambda url: _announce(backend.name, url, settings))
            failed = not backend.healthy()
    if backend.abandoned:  # A clean exit would wait for the engine's thread, or abort inside MLX.
        print(f"mlx-fill: {_FAILED}", file=sys.stderr, flush=True)
        os._exit(1)
    if failed:
        raise UserError(_FAILED)


def _announce(name: str, url: str, settings: Settings) -> None:
    body = json.dumps({"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 200})
    key = ' -H "Authorization: Bearer $MLX_FILL_API_KEY"' if settings.api_key else ""
    print(f"Serving {name} at {url}\nTry it:", flush=True)
    print(f"  curl {url}/chat/completions{key} -H 'Content-Type: application/json' -d '{body}'", flush=True)
