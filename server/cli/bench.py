"""`mlx-fill bench`: times agent workloads against running servers, side by side."""

import argparse
import os
import secrets
from pathlib import Path

from mlx_fill.configs.curves import MAC_CURVES
from mlx_fill.configs.errors import UserError
from mlx_fill.server.cli.timing import report
from mlx_fill.server.cli.timing.client import Client, Server
from mlx_fill.server.cli.timing.prompts import Deck
from mlx_fill.server.cli.timing.runs import read_runs
from mlx_fill.server.cli.timing.workloads import WORKLOADS, play, transcript
from mlx_fill.server.engine.model.blas import load_openblas

_DEFAULT_URL = "http://127.0.0.1:8080/v1"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    listing = "; ".join(f"{name}: {workload.summary}" for name, workload in WORKLOADS.items())
    parser.add_argument(
        "servers", nargs="*", metavar="[NAME=]URL", help=f"base URLs (default: {_DEFAULT_URL})"
    )
    parser.add_argument(
        "--workloads", default="calls,edits,prose,loop", help=f"default: %(default)s. {listing}"
    )
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported (default: %(default)s)")
    parser.add_argument("--seed", type=int, help="draws the requests (default: a new one)")
    parser.add_argument(
        "--model", default="default_model", help="the model name to send (default: %(default)s)"
    )
    parser.add_argument(
        "--estimate",
        choices=MAC_CURVES,
        help="price the passes on this curve: serve with the same --cost-curve, or --replay under it alone",
    )
    parser.add_argument(
        "--replay",
        nargs="?",
        const="",
        metavar="MODEL",
        help="with no server, replay conversations on MODEL's tokenizer and template under each Mac curve",
    )
    parser.add_argument(
        "--runs",
        type=Path,
        metavar="FILE",
        help="what to replay: JSON lines of `tools` and `messages` (default: the mixed transcript)",
    )


def run(args: argparse.Namespace) -> None:
    if args.replay is not None:
        runs = read_runs(args.runs) if args.runs else [transcript()]
        load_openblas()
        from mlx_fill.server.cli.replay import replay

        print(replay(args.replay, runs, [args.estimate] if args.estimate else list(MAC_CURVES)))
        return
    if args.runs:
        raise UserError("--runs needs --replay.")
    names = [name.strip() for name in args.workloads.split(",")]
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise UserError(f"Unknown workload {unknown[0]!r}: choose from {', '.join(WORKLOADS)}.")
    if args.rounds < 1:
        raise UserError("--rounds must be at least 1.")
    clients = [Client(_server(given, args.model)) for given in args.servers or [_DEFAULT_URL]]
    seed = secrets.randbelow(10**6) if args.seed is None else args.seed
    print(f"Client on {report.hardware()}. Seed {seed}, median of {args.rounds}.\n", flush=True)
    players = {client: Deck(seed) for client in clients}
    results = {name: play(name, players, args.rounds) for name in names}
    print(report.times([client.server.name for client in clients], results))
    for number, client in enumerate(clients):
        if fill := report.fill(results, number):
            print(f"\nFill on {client.server.name}, all rounds:\n\n{fill}")
            if args.estimate:
                curve = MAC_CURVES[args.estimate]
                played = {name: (report.answers(results[name][number]), curve) for name in names}
                print(f"\n{report.estimates(played, f'Against plain decoding on {args.estimate}')}")


def _server(given: str, model: str) -> Server:
    name, _, url = given.rpartition("=")
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    return Server(
        name or url, url if url.count("/") > 2 else f"{url}/v1", model, os.environ.get("MLX_FILL_API_KEY", "")
    )
