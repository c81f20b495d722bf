"""`mlx-fill models`: the models on this machine. It reads no weights and uses no network."""

import argparse
import shlex
import sys

from mlx_fill.server.engine.model import loading
from mlx_fill.server.models.inventory import LocalModel, local_models

_ROOMY_SHARE = 0.75  # Of the memory. Larger weights leave little for a conversation's cache.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> None:
    if not (models := local_models()):
        print("No models are in the Hugging Face cache or LM Studio's folder. `mlx-fill serve` fetches one.")
        return
    memory = loading.device_bytes()
    rows = [("MODEL", "KIND", "SIZE", "FITS")]
    rows += [(shlex.quote(m.name), m.kind or "-", _in_units(m.weight_bytes), _fit(m, memory)) for m in models]
    width = max(len(name) for name, *_ in rows)
    table = "".join(f"{name:<{width}}  {kind:<9}  {size:>8}  {fit}\n" for name, kind, size, fit in rows)
    footer = f"Models can use {_in_units(memory)} here. Serve one with `mlx-fill serve MODEL`."
    sys.stdout.write(f"{table}\n{footer}\n")  # In one write, which `head` cannot cut short.


def _fit(model: LocalModel, memory_bytes: int) -> str:
    if model.obstacle:
        return f"- ({model.obstacle})"
    if model.weight_bytes >= memory_bytes:
        return "no"
    return "yes" if model.weight_bytes <= _ROOMY_SHARE * memory_bytes else "barely"


def _in_units(size_bytes: int) -> str:
    if not size_bytes:
        return "-"
    return f"{size_bytes / 1e9:.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.0f} MB"
