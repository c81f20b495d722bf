"""The envelope that chat completions and completions share: numbered choices, then usage."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

from mlx_fill.server.api.http.api_error import ApiError
from mlx_fill.server.api.http.wire import Json, new_id
from mlx_fill.server.api.shared.fields import Completing
from mlx_fill.server.api.shared.usage import fill_usage, total
from mlx_fill.server.values.generation import Finish, Update


class ChoicesWriter(ABC):
    named = False
    id_prefix: str
    chunk_object: str
    whole_object: str

    def __init__(self, request: Completing, model: str, prompts: int = 1) -> None:
        self.id = new_id(self.id_prefix)
        self._head = {"id": self.id, "object": self.chunk_object, "created": int(time.time()), "model": model}
        self._per_prompt = request.n
        self._count = prompts * request.n
        self._streams = request.stream
        self._wants_usage = request.stream_options.include_usage
        self._updates: list[list[Update]] = [[] for _ in range(self._count)]
        self._finishes: dict[int, Finish] = {}

    @abstractmethod
    def _empty(self, index: int, first: bool) -> Json:
        """A choice's chunk with no output in it."""

    @abstractmethod
    def _pieces(self, update: Update) -> Iterator[Json]:
        """A choice's chunks for one update."""

    @abstractmethod
    def _collected(self, index: int, updates: list[Update], finish: Finish) -> Json:
        """A choice of the whole reply."""

    def open(self) -> list[Json]:
        return [self._head | {"choices": [self._empty(index, first=True)]} for index in range(self._count)]

    def write(self, update: Update) -> list[Json]:
        if update.finish:
            self._finishes[update.choice] = update.finish
        if not self._streams:
            self._updates[update.choice].append(update)
            return []
        return [self._head | {"choices": [piece]} for piece in self._pieces(update)]

    def idle(self) -> list[Json]:
        index = next(index for index in range(self._count) if index not in self._finishes)
        return [self._head | {"choices": [self._empty(index, first=False)]}]

    def close(self) -> list[Json]:
        return [self._head | {"choices": [], "usage": self._usage()}] if self._wants_usage else []

    def fail(self, error: ApiError) -> list[Json]:
        return [error.for_openai()]

    def whole(self) -> Json:
        choices = [self._collected(i, updates, self._finishes[i]) for i, updates in enumerate(self._updates)]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _usage(self) -> Json:
        tallies = [self._finishes[index].tally for index in range(self._count)]
        firsts = range(0, self._count, self._per_prompt)
        tally = total(*(tallies[first : first + self._per_prompt] for first in firsts))
        predicted = tally.accepted.get("prediction", 0)
        return {
            "prompt_tokens": tally.prompt_tokens,
            "completion_tokens": tally.completion_tokens,
            "total_tokens": tally.prompt_tokens + tally.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": tally.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": tally.reasoning_tokens,
                "accepted_prediction_tokens": predicted,
                "rejected_prediction_tokens": tally.guessed.get("prediction", 0) - predicted,
            },
            **fill_usage(tally),
        }
