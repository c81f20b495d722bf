"""A reply as a series of blocks that open, grow and close: the shape that Responses and Messages share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from mlx_fill.parsers.events import ArgumentsDelta, CallEnd, CallStart, Reasoning, Text
from mlx_fill.server.api.http.body import parse_json
from mlx_fill.server.api.http.wire import Json, new_id
from mlx_fill.server.values.generation import Finish, Update

BlockKind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    kind: BlockKind
    index: int
    name: str = ""
    key: str = field(default_factory=lambda: new_id(""))  # The random part of its ids.
    pieces: list[str] = field(default_factory=list)
    cut: bool = False  # The token limit ended it.
    broken: bool = False  # A call that must not be run.

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> Json:
        """Read as a request would be, since the client sends them back."""
        arguments: Json = parse_json(self.text.encode() or b"{}")
        return arguments


class BlockWriter(ABC):
    named = True
    first_block_index = 0
    _finish: Finish

    def __init__(self, streams: bool) -> None:
        self._streams = streams
        self._blocks: list[Block] = []
        self._open: Block | None = None

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grew(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterator[Json]: ...

    def write(self, update: Update) -> Iterator[Json]:
        for event in update.events:
            match event:
                case Text(text):
                    yield from self._append("text", text)
                case ArgumentsDelta(text=text):
                    yield from self._append("call", text)
                case Reasoning(text):
                    yield from self._append("reasoning", text)
                case CallStart(name=name):
                    yield from self._begin("call", name)
                case CallEnd(complete=complete):
                    self._blocks[-1].broken = not complete
                    yield from self._end()
        if update.finish:
            self._finish = update.finish
            if self._open:
                self._open.cut = update.finish.reason == "length"
            yield from self._end()

    @property
    def _cut_short(self) -> bool:
        """Also true of a stream that has sent part of a broken call, so that no client runs it."""
        return self._finish.reason == "length" or (self._streams and any(b.broken for b in self._blocks))

    def _append(self, kind: BlockKind, text: str) -> Iterator[Json]:
        if self._open is None or self._open.kind != kind:
            yield from self._begin(kind)
        block = self._blocks[-1]
        block.pieces.append(text)
        yield from self._grew(block, text)

    def _begin(self, kind: BlockKind, name: str = "") -> Iterator[Json]:
        yield from self._end()
        self._open = Block(kind, self.first_block_index + len(self._blocks), name)
        self._blocks.append(self._open)
        yield from self._opened(self._open)

    def _end(self) -> Iterator[Json]:
        block, self._open = self._open, None
        if block:
            yield from self._closed(block)
