"""Makes rows out of the ways in which markup can go on, and finds the row for the tokens just written."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from mlx_fill.fill.strict.prober import ProbeError
from mlx_fill.fill.vocabulary import Vocabulary

TokenTuple = tuple[int, ...]
RowKind = Literal["scaffold", "name", "key", "close", "turn end"]

LONGEST_SPAN = 128  # Tokens of unbroken markup; a template that writes more is doing something else.
_LETTER = re.compile(rb"[^\W\d_]|[\x80-\xff]")


@dataclass(frozen=True, slots=True)
class Row:
    """Once the reply ends with the `trigger`, the tokens of `emit` are the only legal ones to follow."""

    trigger: TokenTuple
    emit: TokenTuple
    kind: RowKind


@dataclass(frozen=True, slots=True)
class Way:
    """One legal way for the markup to go on, as far as it is fixed."""

    ids: TokenTuple
    kind: RowKind


class RowTable:
    """The rows of one place in a call: one wherever all the legal ways agree on the next tokens."""

    def __init__(self, ways: Iterable[Way], vocabulary: Vocabulary, after_value: bool = False) -> None:
        onward: dict[TokenTuple, list[Way]] = {}
        for way in ways:
            if len(way.ids) > LONGEST_SPAN:
                raise ProbeError(f"the template writes over {LONGEST_SPAN} tokens of unbroken markup")
            for cut in range(1, len(way.ids) + 1):
                onward.setdefault(way.ids[:cut], []).append(way)
        self._rows: dict[TokenTuple, Row] = {}
        ahead: dict[TokenTuple, TokenTuple] = {}
        for written, open_ways in onward.items():
            ahead[written] = shared_prefix(way.ids[len(written) :] for way in open_ways)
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
                    self._rows[row.trigger] = replace(row, emit=shared_prefix([row.emit, emit]))
        self._longest = max(map(len, self._rows), default=0)
        self._last_tokens = {trigger[-1] for trigger in self._rows}

    def emit(self, written: Sequence[int], only: RowKind | None = None) -> TokenTuple:
        """The tokens of the row with the longest trigger that ends `written`. With `only`, of that kind."""
        if written[-1] in self._last_tokens:
            tail = tuple(written[-self._longest :])
            for start in range(len(tail)):
                if row := self._rows.get(tail[start:]):
                    return row.emit if only in (None, row.kind) else ()
        return ()

    def rows(self, proves: Callable[[TokenTuple], bool] = lambda _: True) -> list[Row]:
        """The rows whose trigger `proves` to the parser where it stands, less those that continue one."""
        firing = {trigger: row for trigger, row in self._rows.items() if row.emit and proves(trigger)}
        return [row for trigger, row in firing.items() if trigger[:-1] not in firing]


def _has_letter(ids: TokenTuple, vocabulary: Vocabulary) -> bool:
    return _LETTER.search(vocabulary.spell(ids)) is not None


def shared_prefix(runs: Iterable[TokenTuple]) -> TokenTuple:
    return tuple(os.path.commonprefix(list(runs)))
