"""Joins a request to its history, and to the writer of its reply."""

from collections.abc import Callable
from functools import partial

from mlx_fill.server.api.backend import Backend
from mlx_fill.server.api.dialect import Exchange
from mlx_fill.server.api.responses import compaction
from mlx_fill.server.api.responses.history import as_json, history_of
from mlx_fill.server.api.responses.items import InputItem
from mlx_fill.server.api.responses.reply import ResponsesWriter
from mlx_fill.server.api.responses.request import CompactRequest, ResponsesRequest
from mlx_fill.server.api.responses.store import Store
from mlx_fill.server.api.responses.summary import CompactedWriter, SummaryWriter
from mlx_fill.server.api.responses.tools import Catalogue
from mlx_fill.server.api.wire import Json, dumps
from mlx_fill.server.prompt.conversation import Conversation


class Responses:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.store = Store()

    def exchange(self, request: ResponsesRequest, model: str) -> Exchange:
        history = history_of(request, self.store)
        items, catalogue = compaction.unsealed(history), Catalogue(request.tools)
        conversation = request.continuing(items, catalogue)
        triggered = bool(request.input) and request.input[-1].type == "compaction_trigger"
        if not (triggered or isinstance(request, CompactRequest)):
            writer = ResponsesWriter(request, model, catalogue.offers, self._keeper(request, history))
            return Exchange(conversation, writer, request.stream)

        context = self._backend.context_tokens
        retained = compaction.retained(history, characters=context // 2)  # About an eighth of the context.
        seal = partial(compaction.sealed, history=items)
        if isinstance(request, CompactRequest):
            writer = CompactedWriter(request, model, seal, retained)
        else:
            writer = SummaryWriter(
                request, model, seal, partial(self._keep, request, dumps(retained).encode())
            )
        return Exchange(compaction.summarising(conversation, context, self._count), writer, request.stream)

    def count_input(self, request: ResponsesRequest) -> Json:
        tokens = self._count(self.exchange(request, self._backend.name).conversation)
        return {"object": "response.input_tokens", "input_tokens": tokens}

    def _count(self, conversation: Conversation) -> int:
        return len(self._backend.render(conversation)[1])

    def _keeper(self, request: ResponsesRequest, history: list[InputItem]) -> Callable[[Json], None]:
        return partial(self._keep, request, as_json(history) if request.store else b"")

    def _keep(self, request: ResponsesRequest, history: bytes, response: Json) -> None:
        if request.store:
            self.store.keep(history, response)
