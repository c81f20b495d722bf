"""One streamed chat request, timed."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx

from mlx_fill.configs.errors import UserError

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Server:
    name: str
    url: str
    model: str
    api_key: str = ""


@dataclass(slots=True)
class Answer:
    seconds: float = 0.0
    content: str = ""
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)
    usage: Json = field(default_factory=dict)

    def as_message(self) -> Json:
        return {"role": "assistant", "content": self.content} | (
            {"tool_calls": self.calls} if self.calls else {}
        )

    def gist(self) -> tuple[str, list[str]]:
        """Equal for answers that differ only in ids and in the spacing of JSON."""
        functions = [call["function"] for call in self.calls]
        return self.content.strip(), ["".join((f["name"] + f["arguments"]).split()) for f in functions]


class Client:
    def __init__(self, server: Server) -> None:
        self.server = server
        headers = {"Authorization": f"Bearer {server.api_key}"} if server.api_key else {}
        self._http = httpx.Client(base_url=server.url, headers=headers, timeout=900, trust_env=False)

    def ask(self, body: Json) -> Answer:
        stream = {"model": self.server.model, "stream": True, "stream_options": {"include_usage": True}}
        answer, started = Answer(), time.perf_counter()
        with self._post("chat/completions", {"temperature": 0} | body | stream) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    self._absorb(answer, json.loads(line[6:]))
        answer.seconds = time.perf_counter() - started
        return answer

    def render(self, body: Json) -> Json:
        """The prompt of a chat request. Only mlx-fill has this endpoint."""
        with self._post("chat/completions/render", body) as response:
            return dict(json.loads(response.read()))

    @contextmanager
    def _post(self, path: str, body: Json) -> Iterator[httpx.Response]:
        # In ASCII, since a recording may hold half of a surrogate pair, which UTF-8 cannot carry.
        content, headers = json.dumps(body), {"Content-Type": "application/json"}
        try:
            with self._http.stream("POST", path, content=content, headers=headers) as response:
                if response.is_error:
                    raise UserError(
                        f"{self.server.url} answered {response.status_code}: {response.read()[:200]!r}"
                    )
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UserError(f"Cannot reach {self.server.url}: {error}") from error

    def _absorb(self, answer: Answer, chunk: Json) -> None:
        if "error" in chunk:
            raise UserError(f"{self.server.url} failed mid-stream: {chunk['error']}")
        answer.usage = chunk.get("usage") or answer.usage
        for choice in chunk.get("choices") or ():
            answer.content += choice["delta"].get("content") or ""
            answer.reasoning += choice["delta"].get("reasoning_content") or ""
            for delta in choice["delta"].get("tool_calls") or ():
                if name := delta["function"].get("name"):
                    function = {"name": name, "arguments": ""}
                    answer.calls.append({"id": delta.get("id"), "type": "function", "function": function})
                answer.calls[-1]["function"]["arguments"] += delta["function"].get("arguments") or ""
