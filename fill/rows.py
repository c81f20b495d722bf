"""Strict rows: tokens that the template and the schema leave no choice about.

Only the markup at a row's start is asserted. A model may mean another tool or key than the schema allows, and
that is for the client to see, so the rest of the row is verified like a guess.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from mlx_fill.configs.lru import Lru
from mlx_fill.fill.guess import Ended
from mlx_fill.fill.prober import ProbeError, Prober, Rendering
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers.events import Position, Section
from mlx_fill.parsers.schema import Keys, argument_keys
from mlx_fill.parsers.sentinels import CONTENT, KEY, NAME, OTHER_KEY
from mlx_fill.parsers.tools import Tool

TokenTuple = tuple[int, ...]
RowKind = Literal["scaffold", "name", "key", "close", "turn end"]

_LONGEST_SPAN = 128  # Tokens of markup in a row; a template that writes more is doing something else.
_MOST_KEYS = 24  # With more keys to choose from, the choice is treated as free.
_OTHER_KEYS = (OTHER_KEY, KEY)  # Stand for any key that the schema does not declare.
_OTHER_TOOL = Tool(NAME)
_LETTER = re.compile(rb"[^\W\d_]|[\x80-\xff]")


@dataclass(frozen=True, slots=True)
class Row:
    trigger: TokenTuple
    emit: TokenTuple
    kind: RowKind


@dataclass(frozen=True, slots=True)
class _Way:
    """One legal way for the markup to go on, as far as it is fixed."""

    ids: TokenTuple
    kind: RowKind


class Ahead(NamedTuple):
    """What the rows say comes next."""

    ids: TokenTuple = ()
    markup: int = 0  # How many of the first ids would be the same for any tool and any keys.


class RowTable:
    """The rows of one place in a call: one wherever all the legal ways agree on the next tokens."""

    def __init__(self, ways: Iterable[_Way], vocabulary: Vocabulary, after_value: bool = False) -> None:
        onward: dict[TokenTuple, list[_Way]] = {}
        for way in ways:
            if len(way.ids) > _LONGEST_SPAN:
                raise ProbeError(f"the template writes over {_LONGEST_SPAN} tokens of markup in a row")
            for cut in range(1, len(way.ids) + 1):
                onward.setdefault(way.ids[:cut], []).append(way)
        self._rows: dict[TokenTuple, Row] = {}
        ahead: dict[TokenTuple, TokenTuple] = {}
        for written, open_ways in onward.items():
            ahead[written] = _common(way.ids[len(written) :] for way in open_ways)
            # The first token after a value may have merged with the value's end.
            trigger = written[1:] if after_value and not _has_letter(written[:1], vocabulary) else written
            while trigger and vocabulary.pieces[trigger[0]].isspace():
                trigger = trigger[1:]
            if _has_letter(trigger, vocabulary):
                kind = open_ways[0].kind
                shared = kind == "name" and len(open_ways) == len(onward[written[:1]])
                self._rows[trigger] = Row(trigger, ahead[written], "scaffold" if shared else kind)
        # Markup repeats itself. Where a trigger also ends another place, only what holds for both is safe.
        first_tokens = {trigger[0] for trigger in self._rows}
        for written, emit in ahead.items():
            for start in (at for at, token in enumerate(written) if token in first_tokens):
                if (row := self._rows.get(written[start:])) and row.emit != emit:
                    self._rows[row.trigger] = replace(row, emit=_common([row.emit, emit]))
        self._longest = max(map(len, self._rows), default=0)
        self._last_tokens = {trigger[-1] for trigger in self._rows}

    def emit(self, written: Sequence[int], only: RowKind | None = None) -> TokenTuple:
        if written[-1] in self._last_tokens:
            tail = tuple(written[-self._longest :])
            for start in range(len(tail)):
                if row := self._rows.get(tail[start:]):
                    return row.emit if only in (None, row.kind) else ()
        return ()

    def rows(self, proves: Callable[[TokenTuple], bool] = lambda _: True) -> list[Row]:
        """Those that start a run, among the ones whose trigger `proves` its place to the parser."""
        firing = {trigger: row for trigger, row in self._rows.items() if row.emit and proves(trigger)}
        return [row for trigger, row in firing.items() if trigger[:-1] not in firing]


@dataclass(frozen=True, slots=True)
class Place:
    """One place in a turn: its rows under the request's schemas, and under none."""

    legal: RowTable
    markup: RowTable

    def ahead(self, written: Sequence[int], only: RowKind | None = None) -> Ahead:
        ids = self.legal.emit(written, only)
        return Ahead(ids, len(_common([ids, self.markup.emit(written, only)])) if ids else 0)


class Rows:
    """Every row for one template mode and one set of tools. Raises `ProbeError` if any tool's probe fails."""

    def __init__(self, prober: Prober, vocabulary: Vocabulary, tools: Mapping[str, Tool]) -> None:
        self._prober = prober
        self._vocabulary = vocabulary
        self._tools = tools
        # The places within calls are as many as the orders of their keys, so each waits until it is reached.
        self._places: Lru[Place] = Lru(4096)
        sample = prober.call(_OTHER_TOOL, ()) if tools else Rendering(b"", ())
        # A call without whitespace, and the place in it where its opener must have begun.
        self._sample = b"".join(sample.text.split())
        self._sample_start = len(b"".join(sample.text[: prober.call_start(sample.text)].split()))
        heads = [way for tool in tools.values() for way in self._heads(tool)]
        self.opening = Place(
            RowTable(heads, vocabulary), RowTable(self._before_name(sample) if tools else (), vocabulary)
        )
        turn_end = RowTable(self._turn_ends(), vocabulary)
        self.turn_end = Place(turn_end, turn_end)

    def ahead(self, written: Sequence[int], position: Position, ended: Ended | None) -> Ahead:
        if not (written and position.proven) or position.key is not None:
            return Ahead()
        if position.section is not Section.CALL:
            return self.turn_end.ahead(written)
        if not self._is_the_templates(position.opener):
            return Ahead()
        if position.tool is None:
            return self.within(*ended).ahead(written, "close") if ended else self.opening.ahead(written)
        return self.within(position.tool, position.keys).ahead(written)

    def within(self, name: str, written: tuple[str, ...]) -> Place:
        """The rows of a call to this tool, once these keys have their values."""
        tool = self._tools[name]

        def table(keys: Keys) -> RowTable:
            try:
                return RowTable(self._after(tool, keys, written), self._vocabulary, after_value=bool(written))
            except ProbeError:
                return RowTable((), self._vocabulary)

        return self._places.fetch(
            (name, frozenset(written), written[-1:]),
            lambda: Place(table(argument_keys(tool.parameters)), table(Keys())),
        )

    def _is_the_templates(self, opener: str) -> bool:
        """Rows are cut from the template's spelling, and the end of another may look like its start."""
        return 0 <= self._sample.find(b"".join(opener.encode().split())) <= self._sample_start

    def _before_name(self, real: Rendering) -> Iterator[_Way]:
        for ids in self._runs(real, 0, real.text.find(_OTHER_TOOL.name.encode()), (), first=True):
            yield _Way(self._settled(ids), "scaffold")

    def _heads(self, tool: Tool) -> Iterator[_Way]:
        """From the opener through the name, and on to the first choice or value."""
        keys = argument_keys(tool.parameters)
        first, other = keys.declared[:1], _OTHER_KEYS[:1]
        if keys.closed and not keys.declared:
            return (_Way(way.ids, "name") for way in self._closes(tool, ()))
        if keys.closed and len(keys.declared) == 1 and keys.required:
            return self._fixed(tool, first, first, "name")
        return self._fixed(tool, first or _OTHER_KEYS[1:], other if keys.required else (), "name")

    def _after(self, tool: Tool, keys: Keys, written: tuple[str, ...]) -> Iterator[_Way]:
        last = written[-1:]
        remaining = [key for key in keys.declared if key not in written]
        if keys.closed and len(remaining) <= _MOST_KEYS:
            for key in remaining:
                yield from self._fixed(tool, (*last, key), (*last, key), "key")
        else:
            yield from self._fixed(
                tool, (*last, *(remaining[:1] or _OTHER_KEYS[1:])), (*last, _OTHER_KEYS[0]), "key"
            )
        if keys.required <= set(written):
            yield from self._closes(tool, last)

    def _fixed(
        self, tool: Tool, keys: Sequence[str], other_keys: Sequence[str], kind: RowKind
    ) -> Iterator[_Way]:
        """The tokens of the markup before the last key's value that a second probe does not change."""
        real, gap = self._prober.call(tool, keys), len(keys) - 1
        markup, other = real.gap(gap), self._prober.call(tool, other_keys, variant=True).gap(gap)
        start, end = real.gaps[gap]
        stretches = [(start, end)]
        if markup != other:
            stretches = [(start, start + _shared_words(markup, other))]
            if keys == other_keys:  # Then only an id or a type differs, and structure may follow it.
                stretches.append((end - _shared_words(markup[::-1], other[::-1]), end))
        for low, high in stretches:
            for ids in self._runs(real, low, high, (tool.name, *keys), first=gap == 0):
                yield _Way(self._settled(ids), kind)

    def _closes(self, tool: Tool, last: Sequence[str]) -> Iterator[_Way]:
        """The call's closing markup, with a fork where another call could follow."""
        names, gap = (tool.name, *last), len(last)
        real, other = self._prober.call(tool, last), self._prober.call(tool, last, variant=True)
        low, high = real.gaps[gap]
        markup, varied = real.gap(gap), other.gap(gap)
        if markup != varied and (id_at := _shared_words(markup, varied)):
            yield from (
                _Way(self._settled(ids), "close")
                for ids in self._runs(real, low, low + id_at, names, not last)
            )
            return
        runs = self._runs(real, low, high, names, not last)
        try:
            twice = self._prober.call(tool, last, twice=True)
            more = self._runs(twice, *twice.gaps[gap], names, not last)
        except ProbeError:  # The template takes one call a turn.
            more = runs
        yield from (_Way(_common(pair), "close") for pair in zip(runs, more, strict=False))
        # Without an EOS there is no telling where the model's turn ends and the template's own text begins.
        if self._prober.tokenise(real.text)[-1][2] < len(real.text):
            yield from (_Way(ids, "close") for ids in runs)

    def _turn_ends(self) -> Iterator[_Way]:
        def closing(text: bytes) -> TokenTuple:
            after = text.find(CONTENT.encode()) + len(CONTENT)
            ids = [token for token, start, _ in self._prober.tokenise(text) if start >= after]
            # Until a control token is written, the markup could be the model's prose.
            first = next(
                (at for at, token in enumerate(ids) if token in self._vocabulary.control_ids), len(ids)
            )
            return tuple(ids[first:])

        ids = closing(self._prober.answer)
        if len(ids) <= _LONGEST_SPAN:
            yield _Way(ids, "turn end")
            for tool in list(self._tools.values())[:1]:
                yield _Way(_common([ids, closing(self._prober.answer_and_call(tool))]), "turn end")

    def _runs(
        self, real: Rendering, low: int, high: int, names: Sequence[str], first: bool
    ) -> list[TokenTuple]:
        """The whole tokens between two offsets, broken at each counter."""
        if first:
            low = max(low, self._prober.call_start(real.text))
        ours = [
            hit.span()
            for name in names
            if re.search(r"\d", name)
            for hit in re.finditer(re.escape(name.encode()), real.text)
        ]
        runs: list[list[int]] = [[]]
        for token, start, end in self._prober.tokenise(real.text):
            if low <= start and end <= high:
                numeral = token not in self._vocabulary.control_ids and re.search(
                    rb"\d", real.text[start:end]
                )
                if numeral and not any(left < end and start < right for left, right in ours):
                    runs.append([])
                else:
                    runs[-1].append(token)
        return [*map(self._settled, map(tuple, runs[:-1])), tuple(runs[-1])]

    def _settled(self, ids: TokenTuple) -> TokenTuple:
        """Drop last tokens that could merge with what the model writes next, as ` "` does in ` "/`."""
        for start in range(max(0, len(ids) - 4), len(ids)):
            control = not self._vocabulary.control_ids.isdisjoint(ids[start:])
            if not control and self._vocabulary.extends(self._vocabulary.spell(ids[start:])):
                return ids[:start]
        return ids


def _has_letter(ids: TokenTuple, vocabulary: Vocabulary) -> bool:
    return _LETTER.search(vocabulary.spell(ids)) is not None


def _common(runs: Iterable[TokenTuple]) -> TokenTuple:
    return tuple(os.path.commonprefix(list(runs)))


def _shared_words(first: bytes, second: bytes) -> int:
    """The length of the common prefix, short of a word in which they part by chance."""
    shared = first[: len(os.path.commonprefix([first, second]))]
    parts_in_word = first[len(shared) :][:1].isalnum() and second[len(shared) :][:1].isalnum()
    return len(re.sub(rb"[A-Za-z0-9]+\Z", b"", shared) if parts_in_word else shared)
