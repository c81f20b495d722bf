"""Guesses an argument's value: from the schema, the user's words, and earlier calls."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mlx_fill.fill.guess import Context
from mlx_fill.fill.sources.habits import Habits, Phrase, phrases
from mlx_fill.parsers.schema import enum_values, value_types
from mlx_fill.parsers.tools import Tool

FOCUS_CHARS = 6_000  # Values are looked for in this much of the latest messages.
_SHORT_CHARS = 200
_MOST_CHOICES = 64
_PRIOR_BY_FIT = (0.35, 0.35, 0.7, 0.85)
_REST_OF_WORD = re.compile(r"[\w./-]*\w|(?=[.?!,]?(?:\s|\Z))")


class Value(NamedTuple):
    text: str
    how: str  # It was found; values found alike are right about equally often.
    prior: float


class Values:
    def __init__(self, habits: Habits, context: Context) -> None:
        self._habits = habits
        self._context = context
        self._focus = context.focus[:FOCUS_CHARS]
        self._lowered = self._focus.lower()
        self._phrases = list(phrases(self._focus))
        self._used: set[str] = set()

    def candidates(self, tool: Tool, keys: tuple[str, ...], begun: str) -> Iterator[Value]:
        """For the last of the call's keys so far, likeliest first. `begun` is what is written of it."""
        key = keys[-1]
        last, repeated = self._habits.last_value.get((tool.name, key)) or ("", False)
        choices = list(map(_as_text, enum_values(tool.parameters, key)[:_MOST_CHOICES]))
        yield from (Value(choice, "named", 0.8) for choice in choices if choice.lower() in self._lowered)
        if repeated:
            yield Value(last, "repeat", 0.7)
        before = (arguments.get(key) for arguments in self._context.arguments)
        earlier = [Value(v, "earlier", 0.5) for v in before if isinstance(v, str) and len(v) < _SHORT_CHARS]
        said = [] if choices else self._from_phrases(tool, keys, bool(begun))
        # After a result, an agent often goes on with the same thing; otherwise the user's words come first.
        yield from said + earlier if self._context.last_tool is None else earlier + said
        if last and (begun or choices):
            yield Value(last, "last", 0.4)
        yield from (Value(choice, "choice", 1 / len(choices)) for choice in choices)
        if 0 < len(begun) < _SHORT_CHARS:
            yield from self._whole_word(begun)

    def learn(self, name: str, arguments: Mapping[str, object]) -> None:
        for key, value in arguments.items():
            self._habits.learn_value(name, key, text := _as_text(value), self._phrases)
            self._used.add(text)

    def _from_phrases(self, tool: Tool, keys: tuple[str, ...], begun: bool) -> list[Value]:
        types = value_types(tool.parameters, keys[-1])
        numeric = bool(types) and types <= {"integer", "number", "null"}
        if not (numeric or "string" in types or not types):
            return []
        *others, habit = (self._habits.last_phrase.get((tool.name, key)) for key in keys)

        def fit(phrase: Phrase) -> int:
            return 2 * (phrase.shape == habit.shape) + (phrase.after == habit.after) if habit else 0

        fitting = [phrase for phrase in self._phrases if (phrase.shape == "number") == numeric or begun]
        # Earlier keys that take the same shape of phrase have taken the first ones.
        taken = sum(other.shape == habit.shape for other in others if other and habit)
        ranked = sorted(fitting[taken:] + fitting[:taken], key=lambda p: (p.text in self._used, -fit(p)))
        return [
            Value(p.text, f"fit {fit(p)} of {min(len(ranked), 2)}", _PRIOR_BY_FIT[fit(p)]) for p in ranked
        ]

    def _whole_word(self, begun: str) -> Iterator[Value]:
        at = self._focus.find(begun)
        while at > 0 and self._focus[at - 1].isalnum():
            at = self._focus.find(begun, at + 1)
        if at >= 0 and (rest := _REST_OF_WORD.match(self._focus, at + len(begun))):
            yield Value(begun + rest[0], "word", 0.6)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
