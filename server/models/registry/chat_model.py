"""One chat model. Its weights come and go; its tokenizer, its template and what fill has learned stay.

So a request is checked and rendered before it waits for a swap, and one that is refused causes none.
"""

import logging
import threading
from dataclasses import replace
from functools import cached_property

from mlx_fill.configs.errors import UserError
from mlx_fill.server.engine.cluster.ranks import Leader
from mlx_fill.server.engine.model import loading
from mlx_fill.server.engine.survey import survey
from mlx_fill.server.engine.thread import Engine
from mlx_fill.server.models.card import ModelCard
from mlx_fill.server.models.defaults import DefaultedBackend
from mlx_fill.server.models.registry.found import Found, read_card
from mlx_fill.server.models.registry.residency import Residency
from mlx_fill.server.models.registry.swapped_engine import SwappedEngine
from mlx_fill.server.models.served import ModelBackend
from mlx_fill.server.values.conversation import Conversation, Message, RequestError
from mlx_fill.server.values.generation import Load
from mlx_fill.server.values.listing import Listing

logger = logging.getLogger(__name__)


class ChatModel:
    def __init__(self, found: Found, residency: Residency, is_alone: bool, leader: Leader | None) -> None:
        """An engine that stops is loaded anew, unless the server has no other model and so ends with it."""
        self.found = found
        self.slot = replace(
            found.slot(self._start_engine),
            unload=Engine.unload,
            has_stopped=lambda engine: not (is_alone or engine.healthy()),
        )
        self._settings = found.offer.settings
        self._residency = residency
        self._leader = leader
        self._engine: Engine | None = None  # The latest, which may be closed.
        self._backend: ModelBackend | None = None
        self._preparing = threading.Lock()

    @cached_property
    def card(self) -> ModelCard:
        return self.found.card or read_card(self.found.offer, self.found.folder)

    @property
    def abandoned(self) -> bool:
        """Whether an engine's thread is stuck, so that its memory never comes back."""
        return self._engine is not None and self._engine.abandoned

    @property
    def drafter(self) -> str:
        """What guesses for it, if it has been loaded and anything does."""
        return self._engine.drafter if self._engine else ""

    def healthy(self) -> bool:
        return not self.abandoned and (self._backend is None or self._backend.healthy())

    def load(self) -> Load:
        return self._backend.load() if self._backend else Load()

    def listing(self) -> Listing:
        return self.found.listing(self.slot.state, self._backend.context_tokens if self._backend else None)

    def backend(self) -> ModelBackend:
        """The first call takes seconds, and loads no weights. Raises `ModelLoadError`."""
        try:
            return self.prepare()
        except Exception as error:
            raise self._residency.fail(self.slot, error) from None

    def prepare(self) -> ModelBackend:
        with self._preparing:
            self._backend = self._backend or self._make_backend()
            return self._backend

    def _make_backend(self) -> ModelBackend:
        card, settings = self.card, self._settings
        if self._engine:
            width, capacity_tokens = self._engine.width, self._engine.capacity_tokens
        else:
            width, footprint = survey(self.found.folder, settings)
            capacity_tokens = loading.capacity(
                footprint, loading.cache_bytes(settings, self.found.room_bytes or 0)
            )
        capacity_tokens = min(capacity_tokens, settings.context_tokens or capacity_tokens)
        engine = SwappedEngine(self._residency, self.slot, width, capacity_tokens)
        backend = DefaultedBackend(card, engine, settings)
        if settings.chat_template_kwargs and card.chats:
            try:
                backend.render(Conversation((Message("user", "Hello."),)))
            except RequestError as error:
                raise UserError(f"No prompt can be made with --chat-template-kwargs: {error}") from None
        return backend

    def _start_engine(self) -> Engine:
        if self.abandoned:
            raise UserError("Its engine is stuck.")
        logger.info("Loading %s (tool calls: %s)", self.card.name, self.card.detection.format.name)
        assert self.found.load_weights is not None
        self._engine = Engine(self.found.load_weights, self._settings, self.found.room_bytes)
        if self._leader:
            self._leader.watch(self._engine.abandon)
        return self._engine
