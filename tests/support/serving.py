"""Backends and HTTP servers for tests, on the real engine."""

import queue
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache

from mlx_fill.configs.settings import Settings
from mlx_fill.parsers.message import collect
from mlx_fill.server.api.background import serving, serving_models
from mlx_fill.server.api.serving import HttpServer
from mlx_fill.server.engine.assembly import Weights
from mlx_fill.server.engine.cache.folder import Fingerprint
from mlx_fill.server.engine.model.scripted import ScriptedModel, by_prompt
from mlx_fill.server.engine.thread import Engine
from mlx_fill.server.models.registry.registry import Registry
from mlx_fill.server.models.served import ModelBackend
from mlx_fill.server.models.startup import start
from tests.support.cards import make_card

OPENER = "<|im_start|>assistant\n"
# A test model's own timings are noise, so guesses are planned on a fixed curve unless a test says otherwise.
DEFAULTS = {"port": 0, "cost_curve": "m4-pro", "drain_seconds": 0}


@contextmanager
def backend_for(make_module, card, make_draft=None, **settings):
    settings = Settings(**DEFAULTS | settings)
    engine = Engine(
        lambda: Weights(make_module(), Fingerprint("test", ("test",)), make_draft and make_draft()), settings
    )
    try:
        yield ModelBackend(card, engine, settings.fill)
    finally:
        engine.close()


def scripted_backend(script, card=None, opener=OPENER, **settings):
    """`script` gives the text that follows the prompt's last `opener`: a string, or a function of the prompt.

    It can also be a dict from whole prompts to replies.
    """
    card = card or make_card()
    reply = lru_cache(256)(script) if callable(script) else lambda _: script

    def after_opener(text):
        before, found, written = text.rpartition(opener.encode())
        return reply((before + found).decode(errors="replace")) if found else "", written

    steering = by_prompt(script) if isinstance(script, dict) else after_opener
    return backend_for(lambda: ScriptedModel(card.vocabulary(), steering), card, **settings)


@dataclass
class Served:
    url: str  # Ends in /v1.
    backend: ModelBackend
    server: HttpServer


@contextmanager
def http_server(backend, **settings):
    with serving(backend, Settings(**DEFAULTS | settings)) as (url, server):
        yield Served(url, backend, server)


@dataclass
class ServedModels:
    url: str
    registry: Registry
    server: HttpServer


@contextmanager
def models_server(*folders, **settings):
    """As `mlx-fill serve` does it, in this process."""
    settings = Settings.model_validate(DEFAULTS | {"model": list(map(str, folders))} | settings)
    with closing(start(settings)) as registry, serving_models(registry, settings) as (url, server):
        yield ServedModels(url, registry, server)


@contextmanager
def scripted_server(script, card=None, opener=OPENER, **settings):
    with (
        scripted_backend(script, card, opener, **settings) as backend,
        http_server(backend, **settings) as served,
    ):
        yield served


class Generation:
    """One conversation's first choice, run straight on a backend."""

    def __init__(self, backend, conversation):
        self._updates = queue.SimpleQueue()
        self.cancel = backend.start(conversation, self._updates.put).cancel
        self.tokens, self.events, self.finish, self.error = [], [], None, None

    def next(self):
        update = self._updates.get(timeout=120)
        if update.choice == 0:
            self.tokens += update.tokens
            self.events += update.events
            self.finish, self.error = update.finish, update.error

    def wait(self):
        while not (self.finish or self.error):
            self.next()
        return self

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    @property
    def tally(self):
        return self.finish.tally

    @property
    def passes(self):
        return sum(self.tally.passes.values())

    @property
    def message(self):
        return collect(self.events)


def generate(backend, conversation):
    generation = Generation(backend, conversation).wait()
    assert generation.error is None
    return generation
