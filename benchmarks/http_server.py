"""Servers for the HTTP benchmarks, each in its own process so that its memory and time can be read."""

import ctypes
import logging
import multiprocessing
import resource
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import psutil

from mlx_fill.parsers.events import Text
from mlx_fill.server.values.conversation import Conversation
from mlx_fill.server.values.generation import Finish, Started, Tally, Token, Update

MEMORY_CAP_BYTES = 3 * 2**30
M_MMAP_THRESHOLD = -3  # From glibc's malloc.h.
DOCUMENTS = "{% for document in documents or [] %}{{ document.text }}{% endfor %}"
FAULT = " explode"  # One token. The parser is made to raise when the model says it.

Models = Literal["scripted", "paced", "every kind"]


class PacedBackend:
    """No model, only a token each millisecond, which leaves the cost of the HTTP side alone."""

    name, context_tokens = "paced", 2**20

    def healthy(self) -> bool:
        return True

    def start(self, conversation: Conversation, deliver: Callable[[Update], None]) -> Started:
        def run() -> None:
            for _ in range(conversation.limits.max_tokens or 0):
                time.sleep(0.001)
                deliver(Update(0, (Text(" word"),), (Token(1, b" word", "decoded"),)))
            deliver(Update(0, finish=Finish("length", Tally())))

        threading.Thread(target=run).start()
        return Started(lambda: None, 0, conversation.sampling)


def _keep_no_freed_memory() -> None:
    """MLX's pool of freed buffers is half of this small process, and would hide a slow leak."""
    import_module("mlx.core").set_cache_limit(0)
    if psutil.LINUX:  # glibc would keep those buffers in its place.
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)


def _serve(pipe: Connection, models: Models, bare: bool, settings: dict[str, Any]) -> None:
    if psutil.LINUX:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
    import tests.conftest  # noqa: F401  It loads the BLAS, which must come before MLX.
    from mlx_fill.parsers import Parser
    from mlx_fill.server.models.startup import calm_the_collector
    from tests.server.api.every_kind import every_kind_server
    from tests.server.api.support import obey
    from tests.support.cards import CHATML, make_card
    from tests.support.serving import http_server, scripted_server

    feed = Parser.feed

    def faulty_feed(parser: Parser, text: str, **options: Any) -> Any:
        if text == FAULT:
            raise RuntimeError("an injected fault")
        return feed(parser, text, **options)

    Parser.feed = faulty_feed
    logging.disable(logging.ERROR)
    card = make_card(DOCUMENTS + CHATML, context=2**19)
    folder = tempfile.TemporaryDirectory()
    servers = {
        "scripted": lambda: scripted_server(obey, card, **settings),
        "paced": lambda: http_server(PacedBackend()),
        "every kind": lambda: every_kind_server(Path(folder.name), **settings),
    }
    with folder, servers[models]() as served:
        calm_the_collector()
        if bare:
            _keep_no_freed_memory()
        pipe.send(served.url.removesuffix("/v1"))
        pipe.recv()


@contextmanager
def server_process(
    models: Models = "scripted", bare: bool = False, **settings: Any
) -> Iterator[tuple[str, psutil.Process]]:
    """Gives the root URL and the process: the real engine, unless `models` is "paced"."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(
        target=_serve, args=(theirs, models, bare, settings), daemon=True
    )
    child.start()
    theirs.close()
    try:
        yield ours.recv(), psutil.Process(child.pid)
    finally:
        ours.send("stop")
        child.join()
