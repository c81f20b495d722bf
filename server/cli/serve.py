"""`mlx-fill serve`: load models and answer requests."""

import argparse
import logging
import os
import signal
import sys
from contextlib import closing
from typing import TYPE_CHECKING

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.settings import Settings
from mlx_fill.configs.sources import add_flags, gather, unknown_variables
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
    for warning in unknown_variables(Settings):
        print(f"mlx-fill: warning: {warning}", file=sys.stderr)
    if settings.hosts:
        launch(settings)
    else:
        serve_here(settings)


def serve_here(settings: Settings, leader: "Leader | None" = None) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("mlx_fill").setLevel(logging.INFO)
    # No exception reaches a loading model, so until the server takes over, Ctrl-C simply ends the process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from mlx_fill.server.api.monitor.request_log import check_writable
    from mlx_fill.server.api.serving import bind, serve

    if settings.log_requests:
        check_writable(settings.log_requests)
    with bind(settings) as sock:
        load_openblas()
        from mlx_fill.server.cli.greeting import greeting
        from mlx_fill.server.models.startup import start

        with closing(start(settings, leader)) as registry:
            serve(registry, settings, sock, lambda url: print(greeting(registry, url, settings), flush=True))
            failed = not registry.healthy()
    if registry.abandoned:  # A clean exit would wait for the engine's thread, or abort inside MLX.
        print(f"mlx-fill: {_FAILED}", file=sys.stderr, flush=True)
        os._exit(1)
    if failed:
        raise UserError(_FAILED)
