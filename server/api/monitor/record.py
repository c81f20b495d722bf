"""One request from its arrival to its end, in figures. It holds no text."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, field

from mlx_fill.server.api.http.api_error import ApiError
from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.monitor.phrases import cause_of, describe_miss
from mlx_fill.server.api.shared.usage import total
from mlx_fill.server.values.generation import Progress, Stage, Tally, Update

_STAGES: tuple[Stage, ...] = ("waiting", "loading", "reading", "writing")
_NAMED_ENDINGS = ("disconnected", "slow_client", "shutdown")


@dataclass(eq=False, slots=True)
class Record:
    endpoint: str
    count_tokens: Callable[[int, float], None] = lambda tokens, now: None
    id: str = ""
    model: str | None = None
    outcome: str | None = None
    error: Json | None = None
    arrived: float = field(default_factory=time.monotonic)
    progress: Sequence[Progress] = ()  # Of each choice, once the request has been taken.
    first_token: float | None = None
    last_token: float = 0.0
    first_step_tokens: int = 0
    tokens: int = 0
    filled: int = 0
    choices_per_prompt: int = 1
    tallies: dict[int, list[Tally]] = field(default_factory=dict)  # Of the finished choices, by prompt.
    finish_reasons: set[str] = field(default_factory=set)

    @property
    def tally(self) -> Tally:
        return total(*self.tallies.values())

    def note(self, update: Update) -> None:
        if update.tokens:
            self.last_token = time.monotonic()
            if self.first_token is None:
                self.first_token, self.first_step_tokens = self.last_token, len(update.tokens)
            self.tokens += len(update.tokens)
            self.filled += sum(token.origin != "decoded" for token in update.tokens)
            self.count_tokens(len(update.tokens), self.last_token)
        if update.finish:
            self.tallies.setdefault(update.choice // self.choices_per_prompt, []).append(update.finish.tally)
            self.finish_reasons.add(update.finish.reason)
            # A tally also counts the token that ends a reply, which no update carries.
            self.tokens = max(self.tokens, self.tally.completion_tokens)

    def fail(self, error: ApiError, outcome: str = "error") -> None:
        self.outcome = error.code if error.code in _NAMED_ENDINGS else outcome
        if self.outcome != "disconnected":
            code = error.code or error.for_openai()["error"]["type"]
            self.error = {"status": error.status, "code": code, "message": cause_of(error)}

    def summary(self, loading_models: Collection[str] = ()) -> Json:
        """A figure is None until it is known."""
        now, writes = time.monotonic(), self.first_token is not None or bool(self.finish_reasons)
        decoding_seconds = self.last_token - self.first_token if self.first_token else 0
        stage = max((progress.stage for progress in self.progress), key=_STAGES.index, default="waiting")
        if stage == "waiting" and self.model in loading_models:
            stage = "loading"
        return {
            "id": self.id,
            "endpoint": self.endpoint,
            "model": self.model,
            "outcome": self.outcome or stage,
            "finish_reason": ",".join(sorted(self.finish_reasons)) or None,
            "error": self.error,
            "repeats": 1,
            "seconds": now - self.arrived,
            **self._about_prompt(now),
            "output_tokens": self.tokens if writes else None,
            "filled_share": _ratio(self.filled, self.tokens),
            "overruled_tokens": self.tally.overruled if self.finish_reasons else None,
            "first_token_seconds": self.first_token - self.arrived if self.first_token else None,
            "tokens_per_second": _ratio(self.tokens - self.first_step_tokens, decoding_seconds),
        }

    def _about_prompt(self, now: float) -> Json:
        prompts = self.progress[:: self.choices_per_prompt]  # Its choices share a prompt, so it counts once.
        tokens = sum(prompt.prompt_tokens for prompt in prompts)
        admitted = [prompt for prompt in prompts if prompt.admitted is not None]
        misses = (
            asdict(prompt.miss) | {"message": describe_miss(prompt.miss, prompt.cached_tokens)}
            for prompt in admitted
            if prompt.miss
        )
        return {
            "prompt_tokens": tokens or None,
            "read_tokens": sum(prompt.read_tokens for prompt in admitted) if admitted else None,
            "cached_share": _ratio(sum(p.cached_tokens for p in admitted), tokens) if admitted else None,
            "cache_miss": next(misses, None),
            "queue_seconds": min(((p.admitted or now) - p.queued for p in prompts), default=None),
        }


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
