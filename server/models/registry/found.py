"""What start-up finds out about a model that is offered. Every download happens here."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.lineup import ModelOffer
from mlx_fill.server.engine.assembly import Weights
from mlx_fill.server.engine.cluster.ranks import Leader
from mlx_fill.server.engine.model import loading
from mlx_fill.server.models.card import ModelCard
from mlx_fill.server.models.hub import check_adapter, locate
from mlx_fill.server.models.kinds import Kind, kind_of
from mlx_fill.server.models.registry.budget import Demand
from mlx_fill.server.models.registry.slots import Resident, Slot
from mlx_fill.server.models.retrieval import require_extra
from mlx_fill.server.models.weights import fetch_weights
from mlx_fill.server.values.listing import Listing, ModelState

logger = logging.getLogger(__name__)

_ACTIVATIONS = 1.25  # The room that a model is given, over the caches that --memory-gb asks for.
_MOST_ENCODER_ROOM = 2 * loading.GB  # For its activations, and for widening a small one to float32.


@dataclass(frozen=True, slots=True)
class Found:
    offer: ModelOffer
    kind: Kind
    folder: Path
    card: ModelCard | None = None  # If it has been read already.
    load_weights: Callable[[], Weights] | None = None  # Of a chat model.
    weight_bytes: int = 0  # An estimate, made only if the model shares a budget.
    room_bytes: int | None = None  # For caches and activations. None is all that the weights leave.

    def demand(self) -> Demand:
        memory_gb, room = self.offer.settings.memory_gb, None
        if self.kind is not Kind.CHAT:
            room = min(2 * self.weight_bytes + 1, _MOST_ENCODER_ROOM)
        elif memory_gb:
            room = int(_ACTIVATIONS * memory_gb * loading.GB)
        return Demand(self.offer.name, self.weight_bytes, room, self.offer.pinned)

    def slot(self, load: Callable[[], Resident]) -> Slot[Resident]:
        offer, settings = self.offer, self.offer.settings
        size_bytes = self.weight_bytes + (self.room_bytes or 0)
        most_jobs = settings.max_batch + settings.max_queue
        return Slot(offer.name, load, size_bytes, most_jobs, offer.pinned, settings.idle_seconds)

    def listing(self, state: ModelState, context_tokens: int | None) -> Listing:
        offer = self.offer
        return Listing(offer.name, self.kind.value, state, context_tokens, offer.aliases, offer.pinned)


def find(offer: ModelOffer, leader: Leader | None, *, is_first: bool, shares_budget: bool) -> Found:
    settings, code = offer.settings, offer.settings.trust_remote_code
    folder = locate(offer.source, weights=False, code=code)
    kind, card, load_weights = kind_of(folder), None, None
    if kind is Kind.CHAT:
        if settings.adapter_path:
            check_adapter(settings.adapter_path)
        # Before the weights, so that a template's faults show before gigabytes are fetched.
        card = read_card(offer, folder) if is_first else None
        load_weights = fetch_weights(offer.source, settings, leader)
        if not shares_budget:
            return Found(offer, kind, folder, card, load_weights)
    elif settings.adapter_path or leader:
        flag = "--hosts" if leader else "--adapter-path"
        raise UserError(f"{flag} is for chat models, and {offer.name} is of the kind {kind}.")
    else:
        require_extra(offer.name)
    folder = locate(offer.source, weights=True, code=code)
    beside = [settings.adapter_path] if settings.adapter_path else []
    if settings.draft_model and settings.draft_model.lower() != "none" and kind is Kind.CHAT:
        beside.append(locate(settings.draft_model, weights=True, code=code))
    sizes = (
        loading.estimate_weight_bytes(one, is_encoder=kind is not Kind.CHAT) for one in (folder, *beside)
    )
    weight_bytes = sum(sizes) if shares_budget else 0
    return Found(offer, kind, folder, card, load_weights, weight_bytes)


def read_card(offer: ModelOffer, folder: Path) -> ModelCard:
    """Also logs whatever the model will be unable to do."""
    card = ModelCard.read(offer.name, folder, offer.settings, needs_template=False)
    if not card.chats:
        logger.warning(
            "%s has no chat template, so only /v1/completions is served. See --chat-template.", offer.name
        )
    elif card.fallback:
        logger.warning("%s: %s See --chat-template.", offer.name, card.fallback)
    if card.detection.derived:
        logger.info("No named format reads this template's tool calls, so their markers are derived from it.")
    if not card.detection.reads_calls:
        logger.warning("Requests with tools will be refused: %s. See --format.", card.detection.reason)
    return card
