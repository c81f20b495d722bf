"""The `mlx-fill` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from mlx_fill.configs.errors import UserError

_COMMANDS = {
    "serve": "serve a model over HTTP",
    "models": "list the models on this machine, and whether they fit",
    "connect": "print the settings that point a client at the server",
    "inspect": "show a model's format, thinking switch and strict rows",
    "parse": "parse raw model output from standard input",
    "bench": "time agent workloads against running servers",
    "train-head": "train a draft head, which speeds up prose and reasoning",
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    # transformers warns that PyTorch, which is not needed, is absent.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    parser = argparse.ArgumentParser(
        prog="mlx-fill", description="An OpenAI-compatible MLX server for agents."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {metadata.version('mlx-fill')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:  # Only the chosen command pays for its imports.
            command = import_module(f"mlx_fill.server.cli.{name.replace('-', '_')}")
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except UserError as error:
        sys.exit(f"mlx-fill: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
