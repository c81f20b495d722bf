"""Joins a request to the stored response that it continues."""

from pydantic import TypeAdapter

from mlx_fill.fill.lru import Lru
from mlx_fill.server.api.dialect import Exchange
from mlx_fill.server.api.limits import LIMITS
from mlx_fill.server.api.responses.reply import ResponsesWriter
from mlx_fill.server.api.responses.request import InputItem, ResponsesRequest
from mlx_fill.server.api.responses.tools import offers
from mlx_fill.server.api.wire import Json, dumps
from mlx_fill.server.prompt.conversation import RequestError

ITEMS = TypeAdapter(list[InputItem])

Store = Lru[tuple[bytes, bytes]]  # A response's input and output by its id, as JSON, whose size is exact.


def new_store(most_entries: int = LIMITS.stored_responses, most_bytes: int = LIMITS.stored_bytes) -> Store:
    return Lru(most_bytes, lambda parts: sum(map(len, parts)), most_entries)


def exchange(request: ResponsesRequest, model: str, store: Store) -> Exchange:
    items = [*_recall(store, request.previous_response_id), *request.input]
    offered = list(offers(request.tools))
    # A tool that is declared again later in the history replaces its earlier form.
    added = {offer.tool.name: offer for offer in offers(tool for item in items for tool in item.tools)}
    offered = [offer for offer in offered if offer.tool.name not in added] + list(added.values())
    conversation = request.continuing(items, offered)
    history = ITEMS.dump_json(items, exclude_defaults=True) if request.store else None

    def keep(response_id: str, output: list[Json]) -> None:
        if history:
            store.put(response_id, (history, dumps(output).encode()))

    return Exchange(conversation, ResponsesWriter(request, model, offered, keep), request.stream)


def _recall(store: Store, response_id: str | None) -> list[InputItem]:
    if response_id is None:
        return []
    if (stored := store.get(response_id)) is None:
        raise RequestError(
            f"Previous response {response_id!r:.100} was not found. The server keeps the last "
            f"{LIMITS.stored_responses} at most, and none across a restart: send the whole history as input.",
            "previous_response_id",
            "previous_response_not_found",
        )
    return [item for part in stored for item in ITEMS.validate_json(part)]
