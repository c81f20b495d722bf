"""Joins a request to its history, and to the writer of its reply."""

from functools import partial

from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.responses import compaction, fitting
from mlx_fill.server.api.responses.catalogue import Catalogue
from mlx_fill.server.api.responses.history import as_json, history_of
from mlx_fill.server.api.responses.items import InputItem
from mlx_fill.server.api.responses.request import CompactRequest, ResponsesRequest
from mlx_fill.server.api.responses.store import Store
from mlx_fill.server.api.responses.summary import CompactedWriter, SummaryWriter
from mlx_fill.server.api.responses.writer import ResponsesWriter
from mlx_fill.server.api.service.backend import Backend
from mlx_fill.server.api.shared.content import attachments_of
from mlx_fill.server.api.shared.dialect import Exchange, RequestContext
from mlx_fill.server.values.conversation import Conversation

MOST_REPLY_TOKENS = 4096  # The room that a shortened prompt leaves, unless the context is small.


class Responses:
    def __init__(self, backend: Backend, store: Store) -> None:
        self._backend = backend
        self._reply_tokens = min(MOST_REPLY_TOKENS, backend.context_tokens // 8)
        self._count = partial(_prompt_tokens, backend)
        self._fits = fitting.within(backend.context_tokens - self._reply_tokens, self._count)
        # Of the user's messages, beside a summary. At four characters a token, a quarter of the context.
        self._kept_characters = backend.context_tokens
        self.store = store

    def exchange(self, request: ResponsesRequest, context: RequestContext) -> Exchange:
        history = history_of(request, self.store)
        items = compaction.unsealed(history, self._kept_characters)
        catalogue = Catalogue(request.tools)
        conversation = request.continuing(items, catalogue)
        if not (request.only_compacts or self._is_due(request, conversation)):
            keep = partial(self._keep, request, self._stored(request, history))
            writer = ResponsesWriter(request, context, catalogue.offers, keep)
            conversation = self._truncated(request, conversation)
            return Exchange(conversation, writer, request.stream, on_start=writer.note_start)

        retained = compaction.retained(history, self._kept_characters)
        asking = compaction.summarising(conversation, self._reply_tokens)
        asking = fitting.without_oldest(fitting.clipped(asking, self._fits), self._fits)
        seal = partial(compaction.sealed, history=items)
        if isinstance(request, CompactRequest):
            return Exchange(asking, CompactedWriter(request, context, seal, retained), stream=False)
        keep = partial(self._keep, request, self._stored(request, retained))
        summary = SummaryWriter(request, context, catalogue.offers, keep, seal)

        def compacted() -> Conversation:
            window = compaction.unsealed(
                [*retained, InputItem.model_validate(summary.item)], self._kept_characters
            )
            return self._truncated(request, request.continuing(window, Catalogue(request.tools)))

        sequel = None if request.only_compacts else compacted
        return Exchange(asking, summary, request.stream, on_start=summary.note_start, sequel=sequel)

    def count_input(self, request: ResponsesRequest) -> Json:
        items = compaction.unsealed(history_of(request, self.store), self._kept_characters)
        conversation = self._truncated(request, request.continuing(items, Catalogue(request.tools)))
        return {"object": "response.input_tokens", "input_tokens": self._count(conversation)}

    def _is_due(self, request: ResponsesRequest, conversation: Conversation) -> bool:
        """Clients set thresholds for larger models, so compaction is also due when the context is full."""
        rules = [rule for rule in request.context_management if rule.type == "compaction"]
        if not rules:
            return False
        most = self._backend.context_tokens - self._reply_tokens
        return not fitting.within(min(rules[0].compact_threshold or most, most), self._count)(conversation)

    def _truncated(self, request: ResponsesRequest, conversation: Conversation) -> Conversation:
        return (
            fitting.without_oldest(conversation, self._fits) if request.truncation == "auto" else conversation
        )

    def _stored(self, request: ResponsesRequest, items: list[InputItem]) -> bytes:
        if not request.store:
            return b""
        self.store.keep_images(
            attachments_of(part for item in items for part in (*item.content, *item.output))
        )
        return as_json(items)

    def _keep(self, request: ResponsesRequest, history: bytes, response: Json) -> None:
        if request.store:
            self.store.keep(history, response)


def _prompt_tokens(backend: Backend, conversation: Conversation) -> int:
    return len(backend.render(conversation)[1])
