"""Strict rows: tokens that the template and the schema leave no choice about.

Only the markup at a row's start is asserted. A model may mean another tool or key than the schema allows, and
that is for the client to see, so the rest of the row is verified like a guess.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlx_fill.configs.lru import Lru
from mlx_fill.fill.guess import Ended
from mlx_fill.fill.strict.prober import ProbeError, Prober, Rendering
from mlx_fill.fill.strict.row_table import LONGEST_SPAN, RowKind, RowTable, TokenTuple, Way, shared_prefix
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers.events import Position, Section
from mlx_fill.parsers.schema import Keys, argument_keys
from mlx_fill.parsers.sentinels import CONTENT, KEY, NAME, OTHER_KEY
from mlx_fill.parsers.tools import Tool

_MOST_KEYS = 24  # With more keys to choose from, the choice is treated as free.
_OTHER_KEYS = (OTHER_KEY, KEY)  # Stand for any key that the schema does not declare.
_OTHER_TOOL = Tool(NAME)


class Ahead(NamedTuple):
    """What the rows say comes next."""

    ids: TokenTuple = ()
    markup: int = 0  # How many of the first ids would be the same for any tool and any keys.


@dataclass(frozen=True, slots=True)
class Place:
    """The rows of one place in a turn."""

    legal: RowTable  # Under the request's schemas.
    markup: RowTable  # Under no schema, so for any tool and any keys.

    def ahead(self, written: Sequence[int], only: RowKind | None = None) -> Ahead:
        ids = self.legal.emit(written, only)
        return Ahead(ids, len(shared_prefix([ids, self.markup.emit(written, only)])) if ids else 0)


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
        """Whether the model opened its call the way that the template does.

        Rows come from the template's spelling. The end of another spelling could set one off by chance.
        """
        return 0 <= self._sample.find(b"".join(opener.encode().split())) <= self._sample_start

    def _before_name(self, real: Rendering) -> Iterator[Way]:
        for ids in self._fixed_tokens(real, 0, real.text.find(_OTHER_TOOL.name.encode()), (), first=True):
            yield Way(self._without_mergeable_end(ids), "scaffold")

    def _heads(self, tool: Tool) -> Iterator[Way]:
        """From the opener through the name, and on to the first choice or value."""
        keys = argument_keys(tool.parameters)
        first, other = keys.declared[:1], _OTHER_KEYS[:1]
        if keys.closed and not keys.declared:
            return (Way(way.ids, "name") for way in self._closes(tool, ()))
        if keys.closed and len(keys.declared) == 1 and keys.required:
            return self._fixed(tool, first, first, "name")
        return self._fixed(tool, first or _OTHER_KEYS[1:], other if keys.required else (), "name")

    def _after(self, tool: Tool, keys: Keys, written: tuple[str, ...]) -> Iterator[Way]:
        """What may follow the values of the `written` keys: another key, or the call's close."""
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
    ) -> Iterator[Way]:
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
            for ids in self._fixed_tokens(real, low, high, (tool.name, *keys), first=gap == 0):
                yield Way(self._without_mergeable_end(ids), kind)

    def _closes(self, tool: Tool, last: Sequence[str]) -> Iterator[Way]:
        """The call's closing markup, with a fork where another call could follow."""
        names, gap = (tool.name, *last), len(last)
        real, other = self._prober.call(tool, last), self._prober.call(tool, last, variant=True)
        low, high = real.gaps[gap]
        markup, varied = real.gap(gap), other.gap(gap)
        if markup != varied and (id_at := _shared_words(markup, varied)):
            yield from (
                Way(self._without_mergeable_end(ids), "close")
                for ids in self._fixed_tokens(real, low, low + id_at, names, not last)
            )
            return
        runs = self._fixed_tokens(real, low, high, names, not last)
        try:
            twice = self._prober.call(tool, last, twice=True)
            more = self._fixed_tokens(twice, *twice.gaps[gap], names, not last)
        except ProbeError:  # The template takes one call a turn.
            more = runs
        yield from (Way(shared_prefix(pair), "close") for pair in zip(runs, more, strict=False))
        # Without an EOS there is no telling where the model's turn ends and the template's own text begins.
        if self._prober.tokenise(real.text)[-1][2] < len(real.text):
            yield from (Way(ids, "close") for ids in runs)

    def _turn_ends(self) -> Iterator[Way]:
        """The markup that ends the turn after an answer, with a fork where a call could follow instead."""

        def closing(text: bytes) -> TokenTuple:
            after = text.find(CONTENT.encode()) + len(CONTENT)
            ids = [token for token, start, _ in self._prober.tokenise(text) if start >= after]
            # Until a control token is written, the markup could be the model's prose.
            first = next(
                (at for at, token in enumerate(ids) if token in self._vocabulary.control_ids), len(ids)
            )
            return tuple(ids[first:])

        ids = closing(self._prober.answer)
        if len(ids) <= LONGEST_SPAN:
            yield Way(ids, "turn end")
            for tool in list(self._tools.values())[:1]:
                yield Way(shared_prefix([ids, closing(self._prober.answer_and_call(tool))]), "turn end")

    def _fixed_tokens(
        self, real: Rendering, low: int, high: int, names: Sequence[str], first: bool
    ) -> list[TokenTuple]:
        """The whole tokens between two offsets, in stretches that leave out each number.

        A number in markup is a call's id or counter, which is not fixed, unless it is in one of `names`.
        """
        if first:
            low = max(low, self._prober.call_start(real.text))
        in_names = [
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
                if numeral and not any(left < end and start < right for left, right in in_names):
                    runs.append([])
                else:
                    runs[-1].append(token)
        return [*map(self._without_mergeable_end, map(tuple, runs[:-1])), tuple(runs[-1])]

    def _without_mergeable_end(self, ids: TokenTuple) -> TokenTuple:
        """Drop last tokens that could merge with what the model writes next, as ` "` does in ` "/`."""
        for start in range(max(0, len(ids) - 4), len(ids)):
            control = not self._vocabulary.control_ids.isdisjoint(ids[start:])
            if not control and self._vocabulary.extends(self._vocabulary.spell(ids[start:])):
                return ids[:start]
        return ids


def _shared_words(first: bytes, second: bytes) -> int:
    """The length of the common prefix, short of a word in which they part by chance."""
    shared = first[: len(os.path.commonprefix([first, second]))]
    parts_in_word = first[len(shared) :][:1].isalnum() and second[len(shared) :][:1].isalnum()
    return len(re.sub(rb"[A-Za-z0-9]+\Z", b"", shared) if parts_in_word else shared)
