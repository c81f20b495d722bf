"""POST /v1/completions: a finished prompt in, raw text out."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from mlx_fill.parsers.message import collect
from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.shared.choices import ChoicesWriter
from mlx_fill.server.api.shared.dialect import Exchange
from mlx_fill.server.api.shared.fields import Completing, TopLogprobs, UnsupportedIfSet
from mlx_fill.server.api.shared.usage import logprob_entries
from mlx_fill.server.values.conversation import Conversation, RequestError
from mlx_fill.server.values.generation import Finish, Update


def _single_text(prompt: Any) -> Any:
    if not isinstance(prompt, list):
        return prompt
    if len(prompt) > 1 or not isinstance(prompt[0], str):
        raise ValueError("this server takes one text, not a batch or token ids")
    return prompt[0]


class CompletionRequest(Completing):
    own_words: ClassVar = {"messages": "prompt"}

    prompt: Annotated[str, BeforeValidator(_single_text)]
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: UnsupportedIfSet = None

    def conversation(self) -> Conversation:
        if self.best_of not in (None, self.n):
            raise RequestError("best_of: this server supports it only when it equals n.", "best_of")
        if self.echo and self.logprobs is not None:
            raise RequestError("echo: this server gives no log probabilities for the prompt.", "echo")
        sampling = self.sampling(self.logprobs)
        return Conversation(text=self.prompt, choices=self.n, sampling=sampling, limits=self.limits())


def exchange(request: CompletionRequest, model: str) -> Exchange:
    return Exchange(request.conversation(), CompletionWriter(request, model), request.stream)


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    chunk_object = whole_object = "text_completion"

    def __init__(self, request: CompletionRequest, model: str) -> None:
        super().__init__(request, model)
        self._echo = request.prompt if request.echo else ""
        self._wants_logprobs = request.logprobs is not None
        self._offsets = [len(request.prompt)] * request.n

    def _empty(self, index: int, first: bool) -> Json:
        return {"index": index, "text": self._echo if first else "", "logprobs": None, "finish_reason": None}

    def _pieces(self, update: Update) -> Iterator[Json]:
        if update.events or update.finish or self._wants_logprobs:
            yield self._choice(update.choice, [update], update.finish)

    def _collected(self, index: int, updates: list[Update], finish: Finish) -> Json:
        choice = self._choice(index, updates, finish)
        return choice | {"text": self._echo + choice["text"]}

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
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])  # Characters begun.
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{t["token"]: t["logprob"] for t in (*e["top_logprobs"], e)} for e in entries],
            "text_offset": offsets,
        }
