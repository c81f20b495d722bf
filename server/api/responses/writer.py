"""A response object, and the events that build it."""

import time
from collections.abc import Callable, Iterator, Mapping
from itertools import count

from mlx_fill.parsers.events import Text
from mlx_fill.server.api.http.api_error import ApiError
from mlx_fill.server.api.http.wire import Json, dumps, new_id
from mlx_fill.server.api.responses.catalogue import SEARCH, OfferedTool
from mlx_fill.server.api.responses.repeated_fields import repeated_fields
from mlx_fill.server.api.responses.request import ResponsesRequest
from mlx_fill.server.api.shared.blocks import Block, BlockWriter
from mlx_fill.server.api.shared.dialect import RequestContext
from mlx_fill.server.api.shared.usage import fill_usage, logprob_entries
from mlx_fill.server.values.generation import Started, Token, Update

ITEM_PREFIXES = {"text": "msg_", "reasoning": "rs_", "call": "fc_"}
# OpenAI's SDKs and the Open Responses schema name reasoning's events differently, and each refuses the
# other's name. A client that sends this header gets the schema's.
OPEN_RESPONSES_HEADER = "openresponses-version"


class ResponsesWriter(BlockWriter):
    """Gives the finished response to `keep` before the client can learn that it is over."""

    def __init__(
        self,
        request: ResponsesRequest,
        context: RequestContext,
        offers: Mapping[str, OfferedTool],
        keep: Callable[[Json], None],
    ) -> None:
        super().__init__(request.stream)
        self.id = new_id("resp_")
        self._offers = offers
        self._keep = keep
        self._reasoning_event = "reasoning" if OPEN_RESPONSES_HEADER in context.headers else "reasoning_text"
        self._numbers = count()
        self._output: list[Json] = []
        self._unsent_tokens: list[Token] = []
        self._logprobs: list[Json] = []  # Of the open text block.
        self._head: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": context.backend.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "completed_at": None,
            **repeated_fields(request),
        }

    def note_start(self, started: Started) -> None:
        """Where the request left its sampling to the model, the response tells what that came to."""
        for name, value in (("temperature", started.sampling.temperature), ("top_p", started.sampling.top_p)):
            if self._head[name] is None:
                self._head[name] = 1.0 if value is None else value

    def open(self) -> Iterator[Json]:
        yield self._event("created", response=self._snapshot())
        yield from self.idle()

    def idle(self) -> Iterator[Json]:
        yield self._event("in_progress", response=self._snapshot())

    def write(self, update: Update) -> Iterator[Json]:
        self._unsent_tokens += (token for token in update.tokens if token.logprob is not None)
        if update.events and not any(isinstance(event, Text) for event in update.events):
            self._unsent_tokens.clear()
        return super().write(update)

    def close(self) -> Iterator[Json]:
        if not self._cut_short:
            self._head["completed_at"] = int(time.time())
        self._keep(response := self.whole())
        yield self._event(response["status"], response=response)

    def fail(self, error: ApiError) -> Iterator[Json]:
        failure = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        details = {"code": "server_error", "message": str(error), "param": None}
        # OpenAI has the details in the event itself, and Open Responses in its `error`.
        yield self._event("", **details, error={"type": "server_error", **details}) | {"type": "error"}
        # Some clients act only on that event, and others only on this one.
        yield self._event("failed", response=self._snapshot() | failure)

    def whole(self) -> Json:
        tally = self._finish.tally
        usage = {
            "input_tokens": tally.prompt_tokens,
            "input_tokens_details": {"cached_tokens": tally.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": tally.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": tally.reasoning_tokens},
            "total_tokens": tally.prompt_tokens + tally.completion_tokens,
            **fill_usage(tally),
        }
        response = self._snapshot() | {"status": "completed", "usage": usage}
        if self._cut_short:
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response

    def _opened(self, block: Block) -> Iterator[Json]:
        self._logprobs = []
        yield self._event(
            "output_item.added", output_index=block.index, item=self._item(block, "in_progress")
        )
        if block.kind != "call":
            yield self._about(block, "content_part.added", content_index=0, part=self._part(block, ""))

    def _grew(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind == "text":
            logprobs = logprob_entries(self._unsent_tokens)
            self._unsent_tokens.clear()
            self._logprobs += logprobs
            yield self._about(block, "output_text.delta", content_index=0, delta=text, logprobs=logprobs)
        elif block.kind == "reasoning":
            yield self._about(block, f"{self._reasoning_event}.delta", content_index=0, delta=text)
        elif self._tool_type(block) == "function":
            yield self._about(block, "function_call_arguments.delta", delta=text)

    def _closed(self, block: Block) -> Iterator[Json]:
        if block.broken:
            return  # Clients run a call as soon as its item is done, whatever its status.
        item = self._item(block, "incomplete" if block.cut else "completed")
        if block.kind != "call":
            logprobs = {"logprobs": self._logprobs} if block.kind == "text" else {}
            part = item["content"][0]
            event = "output_text" if block.kind == "text" else self._reasoning_event
            yield self._about(block, f"{event}.done", content_index=0, text=part["text"], **logprobs)
            yield self._about(block, "content_part.done", content_index=0, part=part)
        elif self._tool_type(block) == "custom":
            yield self._about(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._about(block, "custom_tool_call_input.done", input=item["input"])
        elif self._tool_type(block) == "function":
            yield self._about(
                block, "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
            )
        self._output.append(item)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": ITEM_PREFIXES[block.kind] + block.key, "status": status}
        if block.kind != "call":
            item["content"] = [self._part(block, block.text)] if block.pieces else []
            if block.kind == "text":
                return item | {"type": "message", "role": "assistant"}
            return item | {"type": "reasoning", "summary": []}
        offer = self._offers.get(block.name)
        item["call_id"] = f"call_{block.key}"
        if self._tool_type(block) == SEARCH:
            return item | {"type": "tool_search_call", "execution": "client", "arguments": block.arguments()}
        item["name"] = offer.declared.name if offer else block.name
        if offer and offer.namespace:
            item["namespace"] = offer.namespace
        if self._tool_type(block) == "function":
            return item | {"type": "function_call", "arguments": block.text}
        text = block.arguments().get("input", "")
        return item | {"type": "custom_tool_call", "input": text if isinstance(text, str) else dumps(text)}

    def _part(self, block: Block, text: str) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": list(self._logprobs)}

    def _tool_type(self, block: Block) -> str:
        return self._offers[block.name].declared.type if block.name in self._offers else "function"

    def _snapshot(self) -> Json:
        return self._head | {"output": list(self._output)}

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _about(self, block: Block, kind: str, **fields: object) -> Json:
        return self._event(
            kind, item_id=ITEM_PREFIXES[block.kind] + block.key, output_index=block.index, **fields
        )
