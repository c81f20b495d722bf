"""Shares a pass among the known tokens that wait for one. Short prompts go first, and no long one starves."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from mlx_fill.fill.sources.guesser import MAX_WIDTH
from mlx_fill.server.engine.model.model import UNDO_TOKENS
from mlx_fill.server.engine.step.sequence import Sequence

_SHARED_CHUNK = 256  # Prompt tokens in a pass that other streams are waiting on.
_BACKGROUND_CHUNK = 128  # A request that arrives has to wait for one of these.
_SMALLEST_CHUNK = 64
_MOST_PASSES_MISSED = 3  # By the oldest prompt, in a row.


@dataclass(frozen=True, slots=True)
class Chunking:
    """How wide a pass over a prompt may be."""

    most_tokens: int
    most_scores: int  # New tokens times context: some attention kernels hold a score for each pair.
    undoes: bool

    def chunk(self, sequences: Collection[Sequence]) -> int:
        longest = max((sequence.cache.length for sequence in sequences), default=0)
        fitting = self.most_scores // (longest + self.most_tokens)
        chunk = min(self.most_tokens, max(fitting, _SMALLEST_CHUNK))
        if any(sequence.request.background for sequence in sequences):
            return min(chunk, _BACKGROUND_CHUNK)
        streaming = any(s.reply.written and s.backlog <= MAX_WIDTH for s in sequences)
        return min(chunk, _SHARED_CHUNK) if streaming else chunk

    def share_out(
        self, sequences: Collection[Sequence], short_width: Callable[[Sequence], int]
    ) -> dict[Sequence, int]:
        """How many known tokens each sequence feeds. `short_width` says so for those that have only a few."""
        room = self.chunk(sequences)
        short = [sequence for sequence in sequences if sequence.backlog <= min(MAX_WIDTH, self.most_tokens)]
        widths = {sequence: self._up_to_mark(sequence, short_width(sequence)) for sequence in short}
        prompts = sorted((s for s in sequences if s not in widths), key=lambda sequence: sequence.backlog)
        oldest = min(prompts, key=lambda sequence: sequence.request.arrival, default=None)
        if oldest and oldest.passes_missed >= _MOST_PASSES_MISSED:
            return widths | {oldest: self._up_to_mark(oldest, room)}
        # A pass that gives some request its first token takes no chunk of a prompt that it cannot finish.
        answers = any(not sequence.reply.written for sequence in short)
        for sequence in prompts:
            if sequence.backlog > room and answers:
                break
            widths[sequence] = self._up_to_mark(sequence, room)
            room, answers = room - widths[sequence], True
        return widths

    def can_carry_guess(self, sequence: Sequence, width: int) -> bool:
        """Whether this many known tokens may be followed by tokens that might be undone."""
        recorded = width + MAX_WIDTH <= UNDO_TOKENS or not sequence.cache.stateful
        return self.undoes and recorded and width >= sequence.backlog

    def _up_to_mark(self, sequence: Sequence, most: int) -> int:
        start, width = sequence.cache.length, min(sequence.backlog, most)
        if sequence.cache.stateful and (width > UNDO_TOKENS // 2 or not self.undoes):
            # The state inside such a segment cannot be recovered, so it ends where one is wanted.
            return min([width, *(mark - start for mark in sequence.request.marks if mark > start)])
        return width
