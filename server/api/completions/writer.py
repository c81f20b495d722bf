"""A completion, as chunks or whole."""

from collections.abc import Iterator, Sequence

from mlx_fill.parsers.message import collect
from mlx_fill.server.api.completions.request import CompletionRequest
from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.shared.choices import ChoicesWriter
from mlx_fill.server.api.shared.dialect import Exchange, RequestContext
from mlx_fill.server.api.shared.usage import logprob_entries
from mlx_fill.server.values.generation import Finish, Update


def exchange(request: CompletionRequest, context: RequestContext) -> Exchange:
    conversation, backend = request.conversation(), context.backend
    texts = [prompt if isinstance(prompt, str) else backend.decode(prompt) for prompt in request.prompt]
    return Exchange(conversation, CompletionWriter(request, backend.name, texts), request.stream)


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    chunk_object = whole_object = "text_completion"

    def __init__(self, request: CompletionRequest, model: str, prompts: Sequence[str]) -> None:
        super().__init__(request, model, len(prompts))
        prompt_of_choice = [prompt for prompt in prompts for _ in range(request.n)]
        self._echoes = [prompt if request.echo else "" for prompt in prompt_of_choice]
        self._offsets = [len(prompt) for prompt in prompt_of_choice]
        self._wants_logprobs = request.logprobs is not None

    def _empty(self, index: int, first: bool) -> Json:
        text = self._echoes[index] if first else ""
        return {"index": index, "text": text, "logprobs": None, "finish_reason": None}

    def _pieces(self, update: Update) -> Iterator[Json]:
        if update.events or update.finish or self._wants_logprobs:
            yield self._choice(update.choice, [update], update.finish)

    def _collected(self, index: int, updates: list[Update], finish: Finish) -> Json:
        choice = self._choice(index, updates, finish)
        return choice | {"text": self._echoes[index] + choice["text"]}

    def _choice(self, index: int, updates: Sequence[Update], finish: Finish | None) -> Json:
        return {
            "index": index,
            "text": collect(event for update in updates for event in update.events).content,
            "logprobs": self._logprobs(index, updates) if self._wants_logprobs else None,
            "finish_reason": finish.reason if finish else None,
        }

    def _logprobs(self, index: int, updates: Sequence[Update]) -> Json:
        entries = logprob_entries(token for update in updates for token in update.tokens)
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[index])
            self._offsets[index] += _characters_begun(entry["bytes"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{t["token"]: t["logprob"] for t in (*e["top_logprobs"], e)} for e in entries],
            "text_offset": offsets,
        }


def _characters_begun(piece: Sequence[int]) -> int:
    """A token may hold part of a character. In UTF-8, the bytes that only continue one are 10xxxxxx."""
    return sum(byte >> 6 != 0b10 for byte in piece)
