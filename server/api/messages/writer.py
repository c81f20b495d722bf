"""A reply in Anthropic's shape, as events or whole."""

from collections.abc import Iterator

from mlx_fill.server.api.http.api_error import ApiError
from mlx_fill.server.api.http.wire import Json, new_id
from mlx_fill.server.api.messages.request import MessagesRequest
from mlx_fill.server.api.shared.blocks import Block, BlockWriter
from mlx_fill.server.api.shared.dialect import Exchange, RequestContext
from mlx_fill.server.api.shared.usage import fill_usage
from mlx_fill.server.values.generation import Started

DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
SIGNATURE = "unsigned"  # Never checked. Clients send a thinking block back only if it has one.


def exchange(request: MessagesRequest, context: RequestContext) -> Exchange:
    writer = MessagesWriter(request, context.backend.name)
    return Exchange(
        request.conversation(), writer, request.stream, ends_with_done=False, on_start=writer.note_start
    )


class MessagesWriter(BlockWriter):
    def __init__(self, request: MessagesRequest, model: str) -> None:
        super().__init__(request.stream)
        self.id = new_id("msg_")
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": model}
        self._prompt_tokens = 0

    def note_start(self, started: Started) -> None:
        self._prompt_tokens = started.prompt_tokens

    def open(self) -> Iterator[Json]:
        # How much of the prompt is cached is not known yet. The protocol's last delta corrects the counts.
        usage = {"input_tokens": self._prompt_tokens, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._head | empty}

    def idle(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def close(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def fail(self, error: ApiError) -> Iterator[Json]:
        yield error.for_anthropic()

    def whole(self) -> Json:
        content = [_content(block, block.text) for block in self._blocks if not block.broken]
        return self._head | {"content": content, **self._stop(), "usage": self._usage()}

    def _opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}

    def _grew(self, block: Block, text: str) -> Iterator[Json]:
        yield _delta(block, *DELTAS[block.kind], text)

    def _closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", "signature", SIGNATURE)
        yield {"type": "content_block_stop", "index": block.index}

    def _stop(self) -> Json:
        if self._cut_short:
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if self._finish.reason == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        matched = self._finish.stop
        return {"stop_reason": "stop_sequence" if matched else "end_turn", "stop_sequence": matched}

    def _usage(self) -> Json:
        tally = self._finish.tally
        return {
            "input_tokens": tally.prompt_tokens - tally.cached_tokens,
            "cache_read_input_tokens": tally.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": tally.completion_tokens,
            "output_tokens_details": {"thinking_tokens": tally.reasoning_tokens},
            **fill_usage(tally),
        }


def _delta(block: Block, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


def _content(block: Block, text: str) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": SIGNATURE if text else ""}
    return {
        "type": "tool_use",
        "id": f"toolu_{block.key}",
        "name": block.name,
        "input": block.arguments() if text else {},
    }
