"""Fill for one reply, and what it shares with the others: plans, indexed text and odds."""

import json
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Literal

from mlx_fill.fill import echo
from mlx_fill.fill.calls import CallSource
from mlx_fill.fill.corpus import BREAK, Corpus
from mlx_fill.fill.guess import Appetite, Context, Ended, Guess, Source
from mlx_fill.fill.guesser import Guesser
from mlx_fill.fill.habits import Habits
from mlx_fill.fill.lru import Lru
from mlx_fill.fill.odds import Odds
from mlx_fill.fill.probes import ProbeError, Prober
from mlx_fill.fill.rows import Rows
from mlx_fill.fill.skeleton import Skeletons
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers.events import ArgumentsDelta, CallEnd, CallStart, Event, Position, Section
from mlx_fill.parsers.oracle import Oracle
from mlx_fill.parsers.tools import Tool

Level = Literal["off", "strict", "all"]

_PLANS = 32
_PROMPT_BYTES = 8 << 20
_HISTORY_BYTES = 1 << 20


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


class Filler:
    def __init__(self, rows: Rows | None, guesser: Guesser | None, history: Corpus) -> None:
        self._rows = rows
        self._guesser = guesser
        self._history = history
        self._call: list[str] = []  # The open call's name, then the pieces of its arguments.
        # A call ends with its arguments, but its markup goes on: this is its tool and keys until then.
        self._closing: Ended | None = None

    def advance(self, token: int, events: Sequence[Event], position: Position) -> None:
        if position.tool is not None:
            self._closing = (position.tool, position.keys + (() if position.key is None else (position.key,)))
        elif position.section is not Section.CALL:
            self._closing = None
        if self._guesser:
            self._guesser.advance(token)
            self._learn(events)

    def asserted(self, written: Sequence[int], position: Position) -> Sequence[int]:
        return self._rows.asserted(written, position, self._closing) if self._rows else ()

    def propose(self, position: Position, appetite: Appetite) -> Guess:
        return self._guesser.propose(position, self._closing, appetite) if self._guesser else Guess()

    def finish(self, events: Sequence[Event]) -> None:
        if self._guesser:
            self._learn(events)
            self._history.add(bytes(self._guesser.written) + BREAK)

    def _learn(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, CallStart):
                self._call = [event.name]
            elif isinstance(event, ArgumentsDelta):
                self._call.append(event.text)
            elif isinstance(event, CallEnd) and event.complete and self._guesser and self._guesser.calls:
                # Python has limits on digits and depth; JSON has none.
                with suppress(ValueError, RecursionError):
                    self._guesser.calls.learn(self._call[0], json.loads("".join(self._call[1:])))


class Fill:
    def __init__(self, vocabulary: Vocabulary, level: Level) -> None:
        self._vocabulary = vocabulary
        self.level = level
        self._plans: Lru[Plan] = Lru(_PLANS)
        self._prompts = Corpus(_PROMPT_BYTES)
        self._history = Corpus(_HISTORY_BYTES)
        self._odds = Odds()

    def plan(self, key: Hashable, oracle: Callable[[], Oracle], tools: Sequence[Tool]) -> Plan | None:
        """`key` stands for the mode and the tools."""
        if self.level == "off":
            return None
        return self._plans.fetch(key, lambda: Plan(oracle(), self._vocabulary, tools))

    def filler(self, plan: Plan | None, context: Context) -> Filler:
        guesser = self._guesser(plan, context) if self.level == "all" else None
        return Filler(plan.rows if plan else None, guesser, self._history)

    def _guesser(self, plan: Plan | None, context: Context) -> Guesser:
        calls = None
        if plan and plan.skeletons:
            calls = CallSource(plan.skeletons, plan.habits, plan.tools, context)
        echo.index(
            self._prompts, context.passages, escapes=bool(plan and plan.skeletons and plan.skeletons.escapes)
        )
        copiers: list[Source] = [
            echo.Echo(self._prompts, "echo"),
            echo.SelfEcho(),
            echo.Echo(self._history, "history"),
        ]
        if context.prediction:
            copiers.insert(0, echo.Rewrite(context.prediction, "prediction", 0.9))
        elif not calls and (block := _code_block(context.focus)):
            copiers.append(echo.Rewrite(block, "echo", 0.4))
        return Guesser(self._vocabulary, Odds(self._odds), copiers, calls)


def _code_block(text: str) -> str:
    """The first one, with its fences."""
    code, closed, _ = text.partition("```")[2].partition("\n```")
    return f"```{code}{closed}" if closed else ""
