"""Finished responses and their output items, kept in memory by id."""

import json
from collections.abc import Iterable

from mlx_fill.configs.lru import Lru
from mlx_fill.server.api.http.api_error import ApiError
from mlx_fill.server.api.http.limits import LIMITS, RequestLimits
from mlx_fill.server.api.http.wire import Json, dumps
from mlx_fill.server.values.attachment import Attachment

ENTRY_BYTES = 256  # What an item's id and its place in the map take.


class Store:
    """Everything is kept as JSON, whose size is exact. What is deleted leaves an empty entry."""

    def __init__(self, limits: RequestLimits = LIMITS) -> None:
        self._responses: Lru[tuple[bytes, ...]] = Lru(
            limits.stored_bytes, lambda parts: sum(map(len, parts)), limits.stored_responses
        )
        # Apart from their responses, so that a conversation keeps alive all that it still refers to.
        self._items: Lru[bytes] = Lru(limits.stored_item_bytes, lambda item: len(item) + ENTRY_BYTES)
        self._images: Lru[str] = Lru(limits.stored_image_bytes, lambda source: len(source) + ENTRY_BYTES)

    def keep_images(self, attachments: Iterable[Attachment]) -> None:
        """A history holds only their marks, so each is kept once however many turns follow it."""
        for attachment in attachments:
            self._images.put(attachment.mark, attachment.source)

    def image(self, mark: str) -> str:
        """Its source, or nothing if it has been dropped."""
        return self._images.get(mark) or ""

    def keep(self, history: bytes, response: Json) -> None:
        """`history` is the JSON list of the items that came before the response's output."""
        self._responses.put(response["id"], (history, dumps(response).encode()))
        for item in response["output"]:
            self._items.put(item["id"], dumps(item).encode())

    def item(self, item_id: str) -> bytes | None:
        return self._items.get(item_id) or None

    def history(self, response_id: str) -> list[Json] | None:
        """A response's whole input, and then its output."""
        if not (stored := self._responses.get(response_id)):
            return None
        history, response = map(json.loads, stored)
        return [*history, *response["output"]]

    def fetch(self, response_id: str) -> Json:
        if not (stored := self._responses.get(response_id)):
            raise ApiError(404, not_found(response_id), "response_id", "response_not_found")
        response: Json = json.loads(stored[1])
        return response

    def delete(self, response_id: str) -> Json:
        for item in self.fetch(response_id)["output"]:
            self._items.put(item["id"], b"")
        self._responses.put(response_id, ())
        return {"id": response_id, "object": "response.deleted", "deleted": True}


def not_found(response_id: str) -> str:
    return (
        f"Response {response_id!r:.100} was not found. The server keeps the last {LIMITS.stored_responses} "
        "at most, and none across a restart."
    )
