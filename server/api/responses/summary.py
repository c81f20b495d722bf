"""Replies whose output is a compaction item, with the model's summary inside it."""

from collections.abc import Callable, Iterator

from mlx_fill.parsers.events import Text
from mlx_fill.server.api.errors import ApiError
from mlx_fill.server.api.responses.reply import ResponsesWriter
from mlx_fill.server.api.responses.request import ResponsesRequest
from mlx_fill.server.api.wire import Json
from mlx_fill.server.engine.job import Update

Seal = Callable[[str], Json]  # Makes the item from the summary.


class SummaryWriter(ResponsesWriter):
    """The response to a `compaction_trigger`."""

    def __init__(
        self, request: ResponsesRequest, model: str, seal: Seal, keep: Callable[[Json], None]
    ) -> None:
        super().__init__(request, model, {}, keep)
        self._seal = seal
        self._pieces: list[str] = []

    def write(self, update: Update) -> Iterator[Json]:
        self._pieces += (event.text for event in update.events if isinstance(event, Text))
        if not update.finish:
            return
        self._finish = update.finish
        if not (summary := "".join(self._pieces).strip()):
            # The client would throw its history away, and have nothing for it.
            raise ApiError(500, "The model wrote no summary, so nothing was compacted.")
        self._output.append(item := self._seal(summary))
        yield self._event("output_item.added", output_index=0, item=item)
        yield self._event("output_item.done", output_index=0, item=item)

    @property
    def _cut_short(self) -> bool:
        """A summary that met its limit still serves, and a client would discard an incomplete one."""
        return False


class CompactedWriter(SummaryWriter):
    """The reply of /v1/responses/compact: the input for the next request."""

    def __init__(self, request: ResponsesRequest, model: str, seal: Seal, retained: list[Json]) -> None:
        super().__init__(request, model, seal, keep=lambda _: None)
        self._retained = retained

    def close(self) -> Iterator[Json]:
        return iter(())

    def whole(self) -> Json:
        response = super().whole()
        shared = {key: response[key] for key in ("id", "created_at", "usage")}
        return shared | {"object": "response.compaction", "output": [*self._retained, *self._output]}
