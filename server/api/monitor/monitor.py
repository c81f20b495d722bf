"""What the server tells its owner: metrics, a log line for each request, and the page's status. No text."""

import logging
import time
from collections import deque
from dataclasses import asdict, dataclass, field, fields
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.service.models import Models
from mlx_fill.server.api.shared.usage import total
from mlx_fill.server.values.generation import Load, Tally, Update

log = logging.getLogger("mlx_fill.requests")

RECENT_REQUESTS = 20
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
LOAD_HELP = {
    "running": "Sequences in the batch",
    "waiting": "Sequences in the queue",
    "active_bytes": "Cache memory held by running sequences",
    "cached_bytes": "Cache memory held by the prefix cache",
    "budget_bytes": "The most memory that caches may hold",
}


@dataclass(eq=False, slots=True)
class Record:
    """One request's progress."""

    endpoint: str
    id: str = ""
    model: str = ""
    outcome: str | None = None
    started: float = field(default_factory=time.monotonic)
    first_token: float | None = None
    last_token: float = 0.0
    first_step_tokens: int = 0
    tokens: int = 0
    filled: int = 0
    choices_per_prompt: int = 1
    tallies: dict[int, list[Tally]] = field(default_factory=dict)  # Of the finished choices, by prompt.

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
        if update.finish:
            self.tallies.setdefault(update.choice // self.choices_per_prompt, []).append(update.finish.tally)
            # A tally also counts the token that ends a reply, which no update carries.
            self.tokens = max(self.tokens, self.tally.completion_tokens)

    def summary(self) -> Json:
        """A figure is None until it is known."""
        tally = self.tally if self.tallies else None
        decoding_seconds = self.last_token - self.first_token if self.first_token else 0
        return {
            "id": self.id,
            "endpoint": self.endpoint,
            "model": self.model,
            "outcome": self.outcome or ("decoding" if self.tokens else "prefill"),
            "prompt_tokens": tally.prompt_tokens if tally else None,
            "cached_share": _ratio(tally.cached_tokens, tally.prompt_tokens) if tally else None,
            "output_tokens": self.tokens,
            "filled_share": _ratio(self.filled, self.tokens),
            "overruled_tokens": tally.overruled if tally else None,
            "first_token_seconds": self.first_token - self.started if self.first_token else None,
            "tokens_per_second": _ratio(self.tokens - self.first_step_tokens, decoding_seconds),
        }


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


class Monitor:
    """Used on the event loop only."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._live: dict[Record, None] = {}
        self._recent: deque[Json] = deque(maxlen=RECENT_REQUESTS)
        self._registry = registry = CollectorRegistry()
        counter = partial(Counter, namespace="mlx_fill", registry=registry)
        histogram = partial(Histogram, namespace="mlx_fill", registry=registry, buckets=SECONDS)
        self._requests = counter("requests", "Requests that ended", ["endpoint", "outcome"])
        self._prompt = counter("prompt_tokens", "Prompt tokens of finished requests")
        self._cached = counter("cached_tokens", "Prompt tokens that came from the cache")
        self._output = counter("output_tokens", "Tokens generated")
        self._asserted = counter("asserted_tokens", "Tokens written without a pass of their own")
        self._overruled = counter("overruled_tokens", "Tokens that a constraint refused or mended")
        self._guessed = counter("guessed_tokens", "Tokens guessed", ["source"])
        self._accepted = counter("accepted_tokens", "Guesses that were right", ["source"])
        self._passes = counter("forward_passes", "Forward passes, counted for each sequence in them")
        self._first_token = histogram("first_token_seconds", "Time from arrival to the first token")
        self._duration = histogram("request_seconds", "Time from arrival to the end of the reply")
        self._gauges = {
            load.name: Gauge(
                load.name, LOAD_HELP.get(load.name, load.name), namespace="mlx_fill", registry=registry
            )
            for load in fields(Load)
        }

    def begin(self, record: Record) -> None:
        self._live[record] = None

    def refuse(self, endpoint: str, status: int) -> None:
        self._requests.labels(endpoint, str(status)).inc()
        log.info("%s refused with %d", endpoint, status)

    def end(self, record: Record) -> None:
        del self._live[record]
        record.outcome = record.outcome or "disconnected"
        summary = record.summary()
        self._recent.appendleft(summary)
        self._count(record)
        log.info("%s", _line(summary))

    def metrics(self) -> bytes:
        for name, value in asdict(self._models.load()).items():
            self._gauges[name].set(value)
        return generate_latest(self._registry)

    def status(self) -> Json:
        listed = self._models.listed()
        return {
            "model": listed[0].name,
            "models": list(map(asdict, listed)),
            "load": asdict(self._models.load()),
            "live": [record.summary() for record in reversed(self._live)],
            "recent": list(self._recent),
        }

    def _count(self, record: Record) -> None:
        self._requests.labels(record.endpoint, record.outcome).inc()
        self._output.inc(record.tokens)
        self._duration.observe(time.monotonic() - record.started)
        if record.first_token:
            self._first_token.observe(record.first_token - record.started)
        if not record.tallies:
            return
        tally = record.tally
        self._prompt.inc(tally.prompt_tokens)
        self._cached.inc(tally.cached_tokens)
        self._asserted.inc(tally.asserted)
        self._overruled.inc(tally.overruled)
        self._passes.inc(sum(tally.passes.values()))
        for source, count in tally.guessed.items():
            self._guessed.labels(source).inc(count)
            self._accepted.labels(source).inc(tally.accepted.get(source, 0))


def _line(summary: Json) -> str:
    figures = (
        ("prompt_tokens", "prompt={}"),
        ("cached_share", "cached={:.0%}"),
        ("output_tokens", "output={}"),
        ("filled_share", "filled={:.0%}"),
        ("overruled_tokens", "overruled={}"),
        ("first_token_seconds", "first_token={:.2f}s"),
        ("tokens_per_second", "speed={:.1f}tok/s"),
        ("model", "model={}"),
    )
    known = (shape.format(summary[key]) for key, shape in figures if summary[key] is not None)
    return " ".join([summary["endpoint"], summary["id"], summary["outcome"], *known])
