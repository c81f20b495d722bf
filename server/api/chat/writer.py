"""A chat completion, as chunks or whole."""

from collections.abc import Iterator, Sequence

from mlx_fill.parsers.events import (
    ArgumentsDelta,
    CallEnd,
    CallStart,
    Citation,
    CitedResult,
    Event,
    Reasoning,
    SearchQuery,
    Text,
)
from mlx_fill.parsers.message import collect
from mlx_fill.server.api.chat.request import ChatRequest
from mlx_fill.server.api.http.wire import Json, new_id
from mlx_fill.server.api.shared.choices import ChoicesWriter
from mlx_fill.server.api.shared.dialect import Exchange, RequestContext
from mlx_fill.server.api.shared.usage import logprob_entries
from mlx_fill.server.values.generation import Finish, Token, Update


def exchange(request: ChatRequest, context: RequestContext) -> Exchange:
    return Exchange(request.conversation(), ChatWriter(request, context.backend.name), request.stream)


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    whole_object = "chat.completion"

    def __init__(self, request: ChatRequest, model: str) -> None:
        super().__init__(request, model)
        self._wants_logprobs = request.logprobs
        self._wants_tokens = request.return_tokens
        self._document_ids = [str(d.get("id", f"doc:{i}")) for i, d in enumerate(request.documents)]
        self._call_ids = [call.id for message in request.messages for call in message.calls()]
        self._citations = [0] * request.n
        self._sent_broken_call: set[int] = set()

    def _empty(self, index: int, first: bool) -> Json:
        return _chunk(index, {"role": "assistant", "content": ""} if first else {})

    def _pieces(self, update: Update) -> Iterator[Json]:
        index = update.choice
        chunks = [_chunk(index, delta) for event in update.events if (delta := self._delta(index, event))]
        if update.tokens and (details := self._token_details(update.tokens)):
            chunks = chunks or [_chunk(index, {})]
            chunks[-1] |= details
        yield from chunks
        if update.finish:
            # Part of a broken call cannot be taken back, and `length` tells a client not to run it.
            reason = "length" if index in self._sent_broken_call else update.finish.reason
            yield _chunk(index, {}) | {"finish_reason": reason}

    def _delta(self, choice: int, event: Event) -> Json | None:
        match event:
            case Text(text):
                return {"content": text}
            case ArgumentsDelta(index, text):
                return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}
            case Reasoning(text):
                return {"reasoning_content": text}
            case CallStart(index, name):
                return {"tool_calls": [{"index": index} | _call(name, "")]}
            case Citation():
                self._citations[choice] += 1
                return {"citations": [self._citation(self._citations[choice] - 1, event)]}
            case SearchQuery(index, text):
                return {"search_queries": [{"index": index, "text": text}]}
            case CallEnd(complete=False):
                self._sent_broken_call.add(choice)
        return None

    def _collected(self, index: int, updates: list[Update], finish: Finish) -> Json:
        reply = collect(event for update in updates for event in update.events)
        extras = {
            "reasoning_content": reply.reasoning,
            "tool_calls": [_call(call.name, call.arguments) for call in reply.calls],
            "citations": [self._citation(i, citation) for i, citation in enumerate(reply.citations)],
            "search_queries": [{"index": i, "text": text} for i, text in enumerate(reply.search_queries)],
        }
        content = reply.content or (None if reply.calls else "")
        message = {"role": "assistant", "content": content, "refusal": None}
        return {
            "index": index,
            "message": message | {key: value for key, value in extras.items() if value},
            "logprobs": None,
            "finish_reason": finish.reason,
            **self._token_details([token for update in updates for token in update.tokens]),
        }

    def _token_details(self, tokens: Sequence[Token]) -> Json:
        details: Json = {}
        if self._wants_logprobs:
            details["logprobs"] = {"content": logprob_entries(tokens), "refusal": None}
        if self._wants_tokens:
            details["tokens"] = [{"id": t.id, "bytes": list(t.piece), "origin": t.origin} for t in tokens]
        return details

    def _citation(self, index: int, citation: Citation) -> Json:
        return {
            "index": index,  # OpenAI's SDK merges the items of any list in a delta by this key.
            "start": citation.start,
            "end": citation.end,
            "text": citation.text,
            "sources": [
                {"call": s.call, "result": s.result, "id": self._source_id(s)} for s in citation.sources
            ],
            "in_reasoning": citation.in_reasoning,
        }

    def _source_id(self, source: CitedResult) -> str | None:
        """The id of the document or the call, or None if the model made the source up."""
        if self._document_ids and source.call == 0:
            ids, position = self._document_ids, source.result
        else:
            first_call = 1 if self._document_ids else 0  # Documents count as the results of call 0.
            ids, position = self._call_ids, source.call - first_call
        return ids[position] if position < len(ids) else None


def _chunk(index: int, delta: Json) -> Json:
    return {"index": index, "delta": delta, "finish_reason": None}


def _call(name: str, arguments: str) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}}
