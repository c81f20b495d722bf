"""Fill for one reply, and what it shares with the others: plans and guessers."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Literal

from mlx_fill.configs.lru import Lru
from mlx_fill.fill.guess import Appetite, Context, Draft, Ended, Guess
from mlx_fill.fill.sources.guesser import Guesser
from mlx_fill.fill.sources.guessers import Guessers
from mlx_fill.fill.sources.habits import Habits
from mlx_fill.fill.sources.skeleton import Skeletons
from mlx_fill.fill.strict.prober import ProbeError, Prober
from mlx_fill.fill.strict.rows import Ahead, Rows
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers.events import Event, Position, Section
from mlx_fill.parsers.oracle import Oracle
from mlx_fill.parsers.schema import argument_keys
from mlx_fill.parsers.tools import Tool

Level = Literal["off", "strict", "all"]

_PLANS = 32
_PREPARED_KEYS = 8
_ROW_CHANCE = 0.997  # For each token. Models seldom leave their schemas.


class Plan:
    """What fill knows about one template mode and one set of tools, whatever the conversation."""

    def __init__(self, oracle: Oracle, vocabulary: Vocabulary, tools: Sequence[Tool]) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self.habits = Habits(self.tools)
        self.rows: Rows | None = None
        self.skeletons: Skeletons | None = None
        self.missing = ""  # Why there are no rows.
        try:
            prober = Prober(oracle, vocabulary)
            self.skeletons = Skeletons(prober, self.tools) if tools else None
            self.rows = Rows(prober, vocabulary, self.tools)
        except ProbeError as error:
            self.missing = str(error)

    def prepare(self, name: str, keys: tuple[str, ...]) -> None:
        """Render what may follow these keys' values, so that it is cached by the time it is needed."""
        if self.rows and self.skeletons:
            self.rows.within(name, keys)
            remaining = [
                key for key in argument_keys(self.tools[name].parameters).declared if key not in keys
            ]
            for key in (*remaining[:_PREPARED_KEYS], None):
                self.skeletons.joint(name, keys[-1], key)


class Filler:
    def __init__(self, plan: Plan | None, guesser: Guesser | None, renderer: Executor | None = None) -> None:
        """With a `renderer`, the markup after a value is made on its thread while the value is written."""
        self._plan = plan
        self._renderer = renderer
        self._guesser = guesser
        # A call ends with its arguments, but its markup goes on: this is its tool and keys until then.
        self._closing: Ended | None = None

    def advance(self, token: int, events: Sequence[Event], position: Position) -> None:
        if position.tool is not None:
            closing = (position.tool, position.keys + (() if position.key is None else (position.key,)))
            if self._plan and self._renderer and position.key is not None and closing != self._closing:
                self._renderer.submit(self._plan.prepare, *closing)
            self._closing = closing
        elif position.section is not Section.CALL:
            self._closing = None
        if self._guesser:
            self._guesser.advance(token, events)

    def ahead(self, written: Sequence[int], position: Position) -> Ahead:
        rows = self._plan.rows if self._plan else None
        return rows.ahead(written, position, self._closing) if rows else Ahead()

    def propose(self, position: Position, appetite: Appetite, expected: Sequence[int] = ()) -> Guess:
        """`expected` is what a row or a grammar says comes next. A guess that agrees with it goes on."""
        guess = self._guesser.propose(position, self._closing, appetite) if self._guesser else Guess()
        if not expected:
            return guess
        count = len(expected)
        rest = slice(count, None) if list(guess.tokens[:count]) == list(expected) else slice(0, 0)
        return Guess(
            [*expected, *guess.tokens[rest]],
            [*[_ROW_CHANCE] * count, *guess.chances[rest]],
            [*["row"] * count, *guess.sources[rest]],
        )

    def draft_chances(self, depth: int) -> list[float]:
        """Of each token that a drafter would write, if those before it are right."""
        return self._guesser.joiner.outlook(depth) if self._guesser else []

    def join(self, draft: Draft, proposed: Guess) -> Guess:
        return self._guesser.joiner.join(draft, proposed) if self._guesser else proposed

    def finish(self, events: Sequence[Event]) -> None:
        if self._guesser:
            self._guesser.finish(events)


class Fill:
    def __init__(self, vocabulary: Vocabulary, level: Level) -> None:
        self._vocabulary = vocabulary
        self.level = level
        self._plans: Lru[Plan] = Lru(_PLANS)
        self._guessers = Guessers(vocabulary)
        self._renderer = ThreadPoolExecutor(1, "markup")

    def plan(self, key: Hashable, oracle: Callable[[], Oracle], tools: Sequence[Tool]) -> Plan | None:
        """`key` stands for the mode and the tools."""
        if self.level == "off":
            return None
        return self._plans.fetch(key, lambda: Plan(oracle(), self._vocabulary, tools))

    def filler(self, plan: Plan | None, context: Context) -> Filler:
        skeletons, habits = (plan.skeletons, plan.habits) if plan else (None, None)
        guesser = self._guessers.start(context, skeletons, habits) if self.level == "all" else None
        return Filler(plan, guesser, self._renderer)
