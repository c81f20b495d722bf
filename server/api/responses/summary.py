"""Replies whose output opens with a compaction item, which has the model's summary inside it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from mlx_fill.parsers.events import Text
from mlx_fill.server.api.http.api_error import ApiError
from mlx_fill.server.api.http.wire import Json, new_id
from mlx_fill.server.api.responses.catalogue import OfferedTool
from mlx_fill.server.api.responses.items import InputItem
from mlx_fill.server.api.responses.request import ResponsesRequest
from mlx_fill.server.api.responses.writer import ResponsesWriter
from mlx_fill.server.api.shared.content import attachments_of, text_of
from mlx_fill.server.api.shared.dialect import RequestContext
from mlx_fill.server.api.shared.usage import total
from mlx_fill.server.values.attachment import MARK, Attachment
from mlx_fill.server.values.generation import Update

Seal = Callable[[str], Json]  # Makes the item from the summary.


class SummaryWriter(ResponsesWriter):
    """The first generation is the summary. If a second follows, it is written as any reply is."""

    first_block_index = 1

    def __init__(
        self,
        request: ResponsesRequest,
        context: RequestContext,
        offers: Mapping[str, OfferedTool],
        keep: Callable[[Json], None],
        seal: Seal,
    ) -> None:
        super().__init__(request, context, offers, keep)
        self.item: Json | None = None
        self._seal = seal
        self._pieces: list[str] = []

    def write(self, update: Update) -> Iterator[Json]:
        if not self.item:
            return self._summarise(update)
        if finish := update.finish:
            update = replace(update, finish=replace(finish, tally=total([finish.tally, self._finish.tally])))
        return super().write(update)

    def _summarise(self, update: Update) -> Iterator[Json]:
        self._pieces += (event.text for event in update.events if isinstance(event, Text))
        if not update.finish:
            return
        if not (summary := "".join(self._pieces).strip()):
            # The client would throw its history away, and have nothing for it.
            raise ApiError(500, "The model wrote no summary, so nothing was compacted.")
        # A summary that met its limit still serves, and a client would discard an incomplete response.
        self._finish = replace(update.finish, reason="stop")
        self.item = self._seal(summary)
        self._output.append(self.item)
        yield self._event("output_item.added", output_index=0, item=self.item)
        yield self._event("output_item.done", output_index=0, item=self.item)


class CompactedWriter(SummaryWriter):
    """The reply of /v1/responses/compact: the input for the next request. It is never streamed or stored."""

    def __init__(
        self, request: ResponsesRequest, context: RequestContext, seal: Seal, retained: Sequence[InputItem]
    ) -> None:
        super().__init__(request, context, {}, lambda _: None, seal)
        self._retained = retained

    def close(self) -> Iterator[Json]:
        return iter(())

    def whole(self) -> Json:
        response = super().whole()
        shared = {key: response[key] for key in ("id", "created_at", "usage")}
        return shared | {
            "object": "response.compaction",
            "output": [*map(_message, self._retained), self.item],
        }


def _part(piece: Attachment | str) -> Json:
    if isinstance(piece, str):
        return {"type": "input_text", "text": piece}
    if not piece.source:
        return _part(piece.note("the conversation was compacted"))
    return {"type": "input_image", "image_url": piece.source, "detail": "low" if piece.low_detail else "auto"}


def _message(item: InputItem) -> Json:
    attachments = {attachment.mark: attachment for attachment in attachments_of(item.content)}
    pieces = re.split(f"\n?({MARK.pattern})\n?", text_of(item.content))
    content = [_part(attachments.get(piece, piece)) for piece in pieces if piece or len(pieces) == 1]
    return {
        "type": "message",
        "id": new_id("msg_"),
        "status": "completed",
        "role": item.role,
        "content": content,
    }
