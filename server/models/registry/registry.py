"""The models that are served, and the one that a request's name means."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple

from mlx_fill.server.engine.cluster.ranks import Leader
from mlx_fill.server.engine.streams import reserve_streams
from mlx_fill.server.models.kinds import Kind
from mlx_fill.server.models.registry.chat_model import ChatModel
from mlx_fill.server.models.registry.found import Found
from mlx_fill.server.models.registry.residency import Residency
from mlx_fill.server.models.registry.retrieval_model import RetrievalModel
from mlx_fill.server.models.registry.slots import Claim
from mlx_fill.server.models.retrieval import Retriever
from mlx_fill.server.models.served import ModelBackend
from mlx_fill.server.values.conversation import RequestError
from mlx_fill.server.values.generation import Load
from mlx_fill.server.values.listing import Listing, UnknownModelError

logger = logging.getLogger(__name__)

_LOGGED_NAMES = 100  # Clients can make up names without end.
_ROUTES = {Kind.CHAT: "/v1/chat/completions", Kind.EMBEDDING: "/v1/embeddings", Kind.RERANK: "/v1/rerank"}

AnyModel = ChatModel | RetrievalModel


class Registry:
    def __init__(self, found: Sequence[Found], budget_bytes: int, leader: Leader | None) -> None:
        """Returns once the first model is loaded."""
        self.budget_bytes = budget_bytes
        self._residency = Residency(budget_bytes)
        self.models: list[AnyModel] = [
            ChatModel(one, self._residency, len(found) == 1, leader)
            if one.kind is Kind.CHAT
            else RetrievalModel(one)
            for one in found
        ]
        self._chats = [model for model in self.models if isinstance(model, ChatModel)]
        self._names = _names(self.models)
        self._logged: set[str] = set()
        reserve_streams(len(found))
        self._residency.open([model.slot for model in self.models])
        try:
            for default in self._chats[:1]:
                default.prepare()
        except BaseException:
            self.close()
            raise

    @property
    def abandoned(self) -> bool:
        """Whether an engine's thread is stuck, so that only `os._exit` can end the process."""
        return any(model.abandoned for model in self._chats)

    def healthy(self) -> bool:
        return all(model.healthy() for model in self._chats)

    def load(self) -> Load:
        loads = [astuple(model.load()) for model in self._chats]
        return Load(*map(sum, zip(*loads, strict=True)))

    def close(self) -> None:
        self._residency.close()

    def listed(self) -> list[Listing]:
        """Chat models come first: a client that takes the first of the list wants one."""
        return [model.listing() for model in sorted(self.models, key=lambda model: model not in self._chats)]

    def describe(self, name: str) -> Listing:
        model = self._named(name) or self._default(name)
        if isinstance(model, ChatModel):
            model.backend()  # Which finds its context.
        return model.listing()

    def chat(self, name: str) -> ModelBackend:
        model = self._named(name)
        if isinstance(model, RetrievalModel):
            kind = model.found.kind
            raise RequestError(f"{name} is of the kind {kind}, and serves only {_ROUTES[kind]}.", "model")
        if model is None:
            model = self._default(name)
            self._note_unknown(name, model)
        return model.backend()

    def retriever(self, name: str | None, kind: str) -> Claim[Retriever]:
        """No other model stands in: its vectors would spoil an index without a sign."""
        served = [m for m in self.models if isinstance(m, RetrievalModel) and m.found.kind == kind]
        model = served[0] if not name and len(served) == 1 else self._named(name or "")
        if not (isinstance(model, RetrievalModel) and model in served):
            raise _unknown(name, kind, served)
        return self._residency.claim(model.slot)

    def _named(self, name: str) -> AnyModel | None:
        return self._names.get(name) or self._names.get(name.casefold())

    def _default(self, name: str) -> ChatModel:
        if not self._chats:
            raise _unknown(name, Kind.CHAT, ())
        return self._chats[0]

    def _note_unknown(self, name: str, default: ChatModel) -> None:
        if name and (name := name[:200]) not in self._logged and len(self._logged) < _LOGGED_NAMES:
            self._logged.add(name)
            logger.info("No model is named %r, so %s answers for it.", name, default.found.offer.name)


def _names(models: Sequence[AnyModel]) -> dict[str, AnyModel]:
    """Names and aliases. Where it leaves no doubt, also in any case, and without a publisher or path."""
    exact = {name: model for model in models for name in (model.found.offer.name, *model.found.offer.aliases)}
    loose = {
        (form.casefold(), model)
        for name, model in exact.items()
        for form in (name, name.rstrip("/").rpartition("/")[2])
    }
    meanings = Counter(form for form, _ in loose)
    return {form: model for form, model in loose if form and meanings[form] == 1} | exact


def _unknown(name: str | None, kind: str, served: Sequence[AnyModel]) -> UnknownModelError:
    if not served:
        return UnknownModelError(
            f"This server has no {kind} model. Add one to its command: mlx-fill serve A B."
        )
    fault = f"No {kind} model is named {name!r:.200}" if name else "The request names no model"
    return UnknownModelError(f"{fault}. This server has {', '.join(m.found.offer.name for m in served)}.")
