"""A draft head as a drafter. It reads the model's own hidden states, so it keeps up at almost no cost."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_fill.fill.guess import Draft
from mlx_fill.server.engine.draft.drawing import Drawing
from mlx_fill.server.engine.heads.head import Head
from mlx_fill.server.engine.model.model import Output
from mlx_fill.server.engine.step.sequence import Sequence
from mlx_fill.server.engine.stock import states
from mlx_fill.server.engine.stock.each import groups_of
from mlx_fill.server.engine.stock.footprint import footprint
from mlx_fill.server.engine.stock.packing import Packer, Shortcuts

_MOST_UNREAD = 8  # More states than this are read at once, for their keys and values alone.
_SHORTCUTS = Shortcuts(joins_attention=True, absorbs=True)


@dataclass(slots=True)
class _Progress:
    """The head's caches have an entry for each position before `read`: its state, with the next token."""

    layers: list[states.Layer]
    read: int
    unread: mx.array | None = None  # The model's states from there on.

    @property
    def end(self) -> int:
        return self.read + (0 if self.unread is None else len(self.unread))

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def up_to(self, position: int) -> "_Progress | None":
        """If a fork goes on with another token, its last entry is out of date, which hardly matters."""
        back = max(self.read - position, 0)
        if any(layer.offset < back for layer in self.layers):
            return None
        layers = [states.cut(layer, layer.offset - back) for layer in self.layers]
        unread = None if self.unread is None or position <= self.read else self.unread[: position - self.read]
        return _Progress(layers, self.read - back, unread)


class HeadDrafter:
    def __init__(self, head: Head, description: str) -> None:
        self.description = description
        self._head = head
        self._packed = _PackedHead(head)
        self._packer = Packer(self._packed)
        layers = head.make_cache()
        if layers:
            head(mx.array([[0]]), head.target.embedding(mx.array([[0]])), layers)
        self.footprint = footprint(layers, lambda _: layers)

    def can_follow(self, sequence: Sequence) -> bool:
        """It needs the state that predicted the last known token."""
        return sequence.backlog <= 1

    def observe(self, sequence: Sequence, start: int, output: Output) -> None:
        if output.hidden is None or sequence.cache.length <= start:
            return
        progress = sequence.cache.draft
        if not isinstance(progress, _Progress) or progress.end != start:
            # As after a prefix from disk. A head drafts nearly as well without the earlier tokens.
            progress = sequence.cache.draft = _Progress(self._head.make_cache(), start)
        unread = output.hidden[: sequence.cache.length - start]
        if progress.unread is not None:
            unread = mx.concatenate([progress.unread, unread])
        progress.unread = unread
        if len(unread) > (_MOST_UNREAD if progress.layers else 1):
            if progress.layers:
                for layer in progress.layers:
                    states.reserve(layer, layer.offset + sequence.request.length - progress.read)
                tokens = mx.array(sequence.request.ids(progress.read + 1, progress.end))
                self._head(tokens[None], unread[None, :-1], progress.layers)
            progress.read, progress.unread = progress.end - 1, mx.contiguous(unread[-1:])
            mx.async_eval(progress.unread, [states.arrays(layer) for layer in progress.layers])

    def write(self, depths: Mapping[Sequence, int]) -> dict[Sequence, Draft]:
        inputs, caches, progresses = {}, {}, {}
        for sequence in depths:
            progress = sequence.cache.draft
            if not isinstance(progress, _Progress) or progress.end != sequence.cache.length:
                continue
            if progress.unread is not None:
                inputs[sequence] = mx.array(sequence.request.ids(progress.read + 1)), progress.unread
                caches[sequence] = self._head.view(progress.layers, sequence.cache.layers)
                progress.read, progress.unread = progress.end, None
                progresses[sequence] = progress
        drawings = {sequence: Drawing(sequence) for sequence in inputs}
        while inputs:
            hidden, logits, ids = self._step(list(inputs.values()), [caches[s] for s in inputs])
            rows = {sequence: slice(at, at + 1) for at, sequence in enumerate(inputs)}
            inputs = {s: (drawings[s].draw(logits[row], ids[row]), hidden[row]) for s, row in rows.items()}
            mx.async_eval([drawings[sequence].arrays() for sequence in inputs])
            inputs = {s: pair for s, pair in inputs.items() if len(drawings[s].tokens) < depths[s]}
        for sequence, progress in progresses.items():
            for layer in progress.layers:  # Even a right guess is read again, with the model's own state.
                layer.trim(depths[sequence] - 1)
        return {sequence: drawing.finish("head") for sequence, drawing in drawings.items()}

    def _step(
        self, inputs: list[tuple[mx.array, mx.array]], caches: list[list[Any]]
    ) -> tuple[mx.array, mx.array, mx.array]:
        """From each sequence's tokens and states to a row each of the next state, logits and their ids."""
        widths = [tokens.size for tokens, _ in inputs]
        tokens = mx.concatenate([tokens.astype(mx.int32) for tokens, _ in inputs])
        hidden = self._packed.hidden = mx.concatenate([hidden for _, hidden in inputs])
        lasts = mx.array(list(accumulate(widths))) - 1
        both, _ = self._packer.forward(tokens, caches, groups_of([[w] for w in widths]), None, _SHORTCUTS)
        next_hidden, readout = mx.split(both[lasts], [hidden.shape[-1]], axis=-1)
        return next_hidden, *self._head.logits(readout)


class _PackedHead(nn.Module):  # type: ignore[misc]
    """A head in the form that a packer takes: tokens in, and one array out."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head
        self.hidden = mx.zeros(0)  # For the next call.

    def __call__(self, tokens: mx.array, cache: list[Any]) -> mx.array:
        return mx.concatenate(list(self.head(tokens, self.hidden[None], cache)), axis=-1)
