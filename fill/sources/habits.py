"""A model's habits with a set of tools: which it calls, which keys it writes, where it finds values."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mlx_fill.configs.lru import Lru
from mlx_fill.parsers.schema import argument_keys
from mlx_fill.parsers.tools import Tool

_MOST_PHRASES = 200
_PHRASES = re.compile(
    r"```[^\n]*\n(?P<block>.*?)\n?```"
    r"|(?<!\w)(?P<mark>[\"'`])(?P<quoted>[^\n]+?)(?P=mark)(?!\w)"
    r"|(?<![\w.])(?P<number>-?\d+(?:\.\d+)?)(?![\w/:-]|\.\w)"
    r"|(?P<path>(?<![\w.~/-])[\w.~/-]*[/_.@:-][\w.~/@:?=&%-]*[\w/])"
    r"|(?<=[\w,] )(?P<name>[A-ZÀ-Þ]\w+(?: [A-ZÀ-Þ]\w+)*)(?![\w/_-]|\.\w)",
    re.DOTALL,
)
_LAST_WORD = re.compile(r"(\w+)\W*\Z")


class Phrase(NamedTuple):
    """A stretch of the user's words that could be an argument."""

    text: str
    shape: str
    after: str  # The word before it.


def phrases(text: str) -> Iterator[Phrase]:
    for _, hit in zip(range(_MOST_PHRASES), _PHRASES.finditer(text), strict=False):
        shape = hit.lastgroup or ""
        before = _LAST_WORD.search(text, max(0, hit.start() - 24), hit.start())
        yield Phrase(hit[shape], shape, before[1].lower() if before else "")


def stems(text: str) -> set[str]:
    return {word[:5].lower() for word in re.findall(r"[A-Z]?[a-z]{3,}", text)}


class Habits:
    """Starts from the schemas, and learns from every call that the model completes."""

    def __init__(self, tools: Mapping[str, Tool]) -> None:
        self.tools = tools
        self._cues: defaultdict[str, Counter[str]] = defaultdict(Counter)  # Word or earlier tool -> tools.
        for tool in tools.values():
            for cue in stems(f"{tool.description} {' '.join(argument_keys(tool.parameters).declared)}"):
                self._cues[cue][tool.name] += 1
            for cue in stems(tool.name):
                self._cues[cue][tool.name] += 3
        self._next_key: Lru[Counter[str | None]] = Lru(8192)
        self.last_value: Lru[tuple[str, bool]] = Lru(4096)  # (tool, key) -> (value, whether it was a repeat).
        self.last_phrase: Lru[Phrase] = Lru(4096)

    def rank_tools(self, cues: set[str]) -> tuple[list[str], bool]:
        """The tools, likeliest first, and whether the first stands clear of the rest."""
        scores = dict.fromkeys(self.tools, 0.0)
        for cue in cues & self._cues.keys():
            counts = self._cues[cue]
            for name, count in counts.items():
                scores[name] += math.log1p(count) * count / counts.total()
        ranked = sorted(scores, key=scores.__getitem__, reverse=True)
        return ranked, len(ranked) == 1 or scores[ranked[0]] > 2 * scores[ranked[1]]

    def rank_keys(self, name: str, written: Sequence[str]) -> tuple[list[str | None], bool]:
        """What may follow these keys, likeliest first (None closes), and whether that is from experience."""
        keys = argument_keys(self.tools[name].parameters)
        remaining = [key for key in keys.declared if key not in written]
        options = [
            *(k for k in remaining if k in keys.required),
            None,
            *(k for k in remaining if k not in keys.required),
        ]
        seen = self._next_key.get((name, *written)) or Counter()
        return sorted(options, key=lambda key: -seen[key]), bool(seen)

    def learn_tool(self, cues: set[str], name: str) -> None:
        for cue in cues:
            if cue in self._cues or len(self._cues) < 20_000:
                self._cues[cue][name] += 1

    def learn_keys(self, name: str, keys: Sequence[str]) -> None:
        for at, key in enumerate([*keys, None]):
            self._next_key.fetch((name, *keys[:at]), Counter)[key] += 1

    def learn_value(self, name: str, key: str, value: str, offered: Sequence[Phrase]) -> None:
        if len(value) <= 200:
            before = self.last_value.get((name, key))
            self.last_value.put((name, key), (value, before is not None and before[0] == value))
        for phrase in offered:
            if phrase.text == value.rstrip("\n"):
                self.last_phrase.put((name, key), phrase._replace(text=""))
                break
