"""The markup of calls as text, cut where the model has a choice."""

from collections.abc import Mapping
from typing import NamedTuple

from mlx_fill.configs.lru import Lru
from mlx_fill.fill.strict.prober import ProbeError, Prober
from mlx_fill.parsers.sentinels import KEY, NAME
from mlx_fill.parsers.tools import Tool


class Joint(NamedTuple):
    """The markup from a call's name, or from the end of a value, to the next value or the end of the turn."""

    before_key: bytes
    key: bytes = b""
    after_key: bytes = b""


class Skeletons:
    """Raises `ProbeError` if the template shows no calls."""

    def __init__(self, prober: Prober, tools: Mapping[str, Tool]) -> None:
        self._prober = prober
        self._tools = tools
        self._joints: Lru[Joint] = Lru(8192)
        sample = Tool(NAME)
        text = prober.call(sample, ()).text
        start = prober.call_start(text)
        self.preamble = text[:start]  # What a call shares with an answer, such as the end of reasoning.
        self.opener = text[start : text.index(sample.name.encode())]
        self._after_key = prober.call(sample, [KEY]).gap(0).rpartition(KEY.encode())[2][:2]
        self.escapes = prober.escapes(sample)

    def joint(self, name: str, previous: str | None, key: str | None) -> Joint:
        return self._joints.fetch(
            (name, previous, key), lambda: self._probe(self._tools[name], previous, key)
        )

    def _probe(self, tool: Tool, previous: str | None, key: str | None) -> Joint:
        try:
            rendering = self._prober.call(tool, [k for k in (previous, key) if k is not None])
        except ProbeError:  # A template that sorts keys shows no joint for another order.
            return Joint(b"")
        markup = rendering.gap(previous is not None)
        if previous is None:
            markup = markup[len(self.preamble) + len(self.opener) + len(tool.name.encode()) :]
        if key is None:
            return Joint(markup)
        spelled = key.encode()
        at = markup.rfind(spelled + self._after_key)  # A short key also occurs inside the markup's own words.
        if at < 0:
            return Joint(markup)
        return Joint(markup[:at], spelled, markup[at + len(spelled) :])
