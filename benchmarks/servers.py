"""Starts mlx-fill and its peer, `mlx_lm.server`, on the same weights, template and BLAS."""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from mlx_fill.server.engine.model.blas import load_openblas

_FIRST = "from mlx_fill.server.engine.model.blas import load_openblas; load_openblas(); "


@contextmanager
def shared_weights(model: str | None) -> Iterator[Path]:
    """A folder that both servers read alike: float32 on a CPU, and a template with tools."""
    load_openblas()
    from mlx_lm.utils import save_model

    from mlx_fill.configs.settings import Settings
    from mlx_fill.server.engine.model import loading
    from mlx_fill.server.models.card import ModelCard
    from mlx_fill.server.models.hub import locate
    from mlx_fill.server.models.startup import default_model

    model = model or default_model()
    source = locate(model, weights=True, code=False)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path in source.iterdir():
            if not path.name.startswith("model") and path.is_file():
                shutil.copyfile(path, folder / path.name)
        save_model(folder, loading.load_module(source, trust_remote_code=False), donate_model=True)
        if not ModelCard.read(model, source, Settings()).template.quirks.writes_calls:
            config = json.loads((folder / "tokenizer_config.json").read_text())
            config["chat_template"] = Path(__file__).with_name("tools-chatml.jinja").read_text()
            config["tool_parser_type"] = "json_tools"
            (folder / "tokenizer_config.json").write_text(json.dumps(config))
        yield folder


def ours(model: Path | str, *flags: str) -> list[str]:
    return [sys.executable, "-c", "from mlx_fill.server.cli import main; main()", "serve", str(model), *flags]


def peer(model: Path) -> list[str]:
    return [sys.executable, "-c", _FIRST + "from mlx_lm.server import main; main()", "--model", str(model)]


@contextmanager
def running(command: list[str]) -> Iterator[str]:
    """Gives the base URL, once the server is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                        break
                time.sleep(0.2)
            else:
                log.seek(0)
                sys.exit(f"The server did not start:\n{log.read()}")
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()
            process.wait()
