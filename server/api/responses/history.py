"""A request's whole history: the response that it continues, and the items that it only names."""

import logging
from collections.abc import Iterator, Sequence

from pydantic import TypeAdapter

from mlx_fill.server.api.http.limits import LIMITS
from mlx_fill.server.api.responses.items import InputItem
from mlx_fill.server.api.responses.request import ResponsesRequest
from mlx_fill.server.api.responses.store import Store, not_found
from mlx_fill.server.values.conversation import RequestError

log = logging.getLogger(__name__)

ITEMS = TypeAdapter(list[InputItem])


def history_of(request: ResponsesRequest, store: Store) -> list[InputItem]:
    return [*_recall(store, request.previous_response_id), *_resolve(store, request.input)]


def as_json(items: list[InputItem]) -> bytes:
    return ITEMS.dump_json(items, exclude_defaults=True, by_alias=True)


def lost(what: str) -> InputItem:
    """Stands in for a part of the history that cannot be had."""
    return InputItem.model_validate({"role": "system", "content": f"[{what} is no longer available.]"})


def _recall(store: Store, response_id: str | None) -> list[InputItem]:
    if response_id is None:
        return []
    if (stored := store.history(response_id)) is None:
        raise RequestError(
            f"{not_found(response_id)} Send the whole history as input.",
            "previous_response_id",
            "previous_response_not_found",
        )
    return ITEMS.validate_python(stored, context=store.image)


def _resolve(store: Store, items: Sequence[InputItem]) -> Iterator[InputItem]:
    """A client that names its items cannot send them instead, so refusing one would end its conversation."""
    room, missing = LIMITS.text_bytes, 0
    for item in items:
        if item.type != "item_reference":
            yield item
        elif stored := store.item(item.id):
            if (room := room - len(stored)) < 0:
                limit = f"the limit 'text_bytes' of {LIMITS.text_bytes}"
                raise RequestError(f"input: the items that it refers to are over {limit}.", "input")
            yield InputItem.model_validate_json(stored)
        else:
            missing += 1
            if not item.id.startswith("rs_"):  # A turn is whole without its reasoning.
                yield lost("An earlier part of this conversation")
    if missing:
        log.warning("%d items that a request refers to are not stored. The model is told so.", missing)
