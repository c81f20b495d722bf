"""What the server tells its owner: metrics, a log line for each request, and the page's status. No text."""

import logging
import time
from collections import deque
from dataclasses import asdict, fields
from functools import partial

from cachetools import TTLCache
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.types import Scope

from mlx_fill.server.api.http.api_error import ApiError
from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.monitor.phrases import log_line
from mlx_fill.server.api.monitor.record import Record
from mlx_fill.server.api.monitor.speedometer import Speedometer
from mlx_fill.server.api.service.served_models import Models
from mlx_fill.server.values.generation import Load

log = logging.getLogger("mlx_fill.requests")

RECENT_REQUESTS = 50
# Any web page can make the guards refuse without end, so their lines are rationed.
GUARD_STATUSES = (401, 403)
GUARD_LINES_A_MINUTE = 100
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
LOAD_HELP = {
    "running": "Sequences in the batch",
    "waiting": "Sequences in the queue",
    "active_bytes": "Cache memory held by running sequences",
    "cached_bytes": "Cache memory held by the prefix cache",
    "budget_bytes": "The most memory that caches may hold",
}


class Monitor:
    """Used on the event loop only."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._live: dict[Record, None] = {}
        self._recent: deque[Json] = deque(maxlen=RECENT_REQUESTS)
        self._speed = Speedometer(time.monotonic())
        self._guard_lines: TTLCache[str, bool] = TTLCache(GUARD_LINES_A_MINUTE, ttl=60)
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

    def begin(self, endpoint: str) -> Record:
        record = Record(endpoint, self._speed.add)
        self._live[record] = None
        return record

    def end(self, record: Record) -> None:
        del self._live[record]
        record.outcome = record.outcome or "disconnected"
        if record.outcome == "refused":
            self._note_refusal(record, record.endpoint)
            return
        summary = record.summary()
        self._recent.appendleft(summary)
        self._count(record)
        log.info("%s", log_line(summary))

    def refuse(self, scope: Scope, error: ApiError) -> None:
        """For a request that has no record."""
        record = Record(scope["path"][:200])
        record.fail(error, "refused")
        # A caller can make up paths, and each label is kept for good.
        self._note_refusal(record, scope["route"].path if "route" in scope else "other")

    def metrics(self) -> bytes:
        for name, value in asdict(self._models.load()).items():
            self._gauges[name].set(value)
        return generate_latest(self._registry)

    def status(self) -> Json:
        listed, now = self._models.listed(), time.monotonic()
        loading = [listing.name for listing in listed if listing.state == "loading"]
        return {
            "model": listed[0].name,
            "models": list(map(asdict, listed)),
            "healthy": self._models.healthy(),
            "load": asdict(self._models.load()),
            "tokens_per_second": self._speed.present(now),
            "tokens_by_second": self._speed.history(now),
            "live": [record.summary(loading) for record in reversed(self._live)],
            "recent": list(self._recent),
        }

    def _note_refusal(self, record: Record, route: str) -> None:
        summary, status = record.summary(), record.error["status"] if record.error else record.outcome
        self._requests.labels(route, str(status)).inc()
        # A client that tries again and again takes one row.
        for earlier in list(self._recent):
            if all(earlier[key] == summary[key] for key in ("endpoint", "model", "outcome", "error")):
                self._recent.remove(earlier)
                summary["repeats"] += earlier["repeats"]
        self._recent.appendleft(summary)
        line = log_line(summary)
        if status in GUARD_STATUSES:
            if line in self._guard_lines or len(self._guard_lines) >= GUARD_LINES_A_MINUTE:
                return
            self._guard_lines[line] = True
        log.warning("%s", line)

    def _count(self, record: Record) -> None:
        self._requests.labels(record.endpoint, record.outcome).inc()
        self._output.inc(record.tokens)
        self._duration.observe(time.monotonic() - record.arrived)
        if record.first_token:
            self._first_token.observe(record.first_token - record.arrived)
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
