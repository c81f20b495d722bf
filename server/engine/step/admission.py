"""Who runs: reuses prefixes, and keeps the caches within the memory budget."""

from collections import deque
from collections.abc import Callable

from mlx_fill.server.engine.cache.cache import checkpoint_bytes
from mlx_fill.server.engine.cache.disk import DiskCache
from mlx_fill.server.engine.cache.prefixes import Entry, PrefixCache, best_match, shared_length
from mlx_fill.server.engine.model.model import Model
from mlx_fill.server.engine.step.sequence import Sequence
from mlx_fill.server.values.generation import Load, Mark

# Reserved ahead of each reply. Reserving its whole limit would leave room for no other.
_HEADROOM_TOKENS = 512
_WORTH_WAITING = 32  # Tokens that another sequence is about to compute.


class Admission:
    def __init__(
        self, model: Model, budget_bytes: int, max_batch: int, disk: DiskCache | None = None
    ) -> None:
        self._model = model
        self._budget_bytes = budget_bytes
        self._max_batch = max_batch
        self._disk = disk
        self.prefixes = PrefixCache()
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._active_bytes = 0

    def load(self) -> Load:
        return Load(
            len(self.running), len(self.waiting), self._active_bytes, self.prefixes.nbytes, self._budget_bytes
        )

    def admit(self, has_time: Callable[[], bool]) -> None:
        """Start waiting sequences in order, while the next pass `has_time` for another prompt."""
        self.waiting = deque(sequence for sequence in self.waiting if not sequence.over)
        for sequence in list(self.waiting):
            if len(self.running) >= self._max_batch or not has_time():
                return
            if self.running and self._reserved() + self._needs(sequence) > self._budget_bytes:
                return
            if self._start(sequence):
                self.waiting.remove(sequence)
                self.running.append(sequence)
                self.make_room()

    def make_room(self) -> None:
        """Evict, then drop checkpoints, and last send the youngest sequence back to the queue."""
        if self._reserved() > self._budget_bytes:
            for sequence in self.running:
                for point in sequence.cache.checkpoints:
                    sequence.cache.drop_checkpoint(point.position)
        while len(self.running) > 1 and self._reserved() > self._budget_bytes:
            sequence = self.running.pop()
            sequence.draw = None  # It is drawn again, the same, after its tokens are fed anew.
            sequence.cache.forget_pass()
            del sequence.cache
            self.waiting.appendleft(sequence)
        self._active_bytes = self._reserved()
        self.prefixes.shrink(self._budget_bytes - self._active_bytes)

    def retire(self) -> list[Sequence]:
        """Take out the sequences that are over. What they computed stays for the next turn or a retry."""
        over = [sequence for sequence in self.running if sequence.over]
        for sequence in over:
            self.running.remove(sequence)
            sequence.draw = None
            sequence.cache.forget_pass()
            if not sequence.failed and sequence.cache.length:
                self.prefixes.add(_entry(sequence))
        if over:
            self.make_room()
        return over

    def _start(self, sequence: Sequence) -> bool:
        """False if it had better wait for a running sequence to compute the prefix that they share."""
        tokens = sequence.tokens()
        match = best_match([*map(_entry, self.running), *self.prefixes.entries], tokens)
        for other in self.running:
            shared = shared_length(other.prompt, tokens[:-1])
            if other.cache.length < shared and shared >= match.reach + _WORTH_WAITING:
                other.marks.setdefault(shared, Mark.FORK)
                return False
        stored = self._disk.restore(tokens, match.reach) if self._disk else None
        sequence.cache = stored or self.prefixes.take(match) or self._model.new_cache()
        if match.shared >= sequence.cache.length + _WORTH_WAITING:
            sequence.marks.setdefault(match.shared, Mark.FORK)
        if not sequence.reply.tally.passes:
            sequence.reply.tally.cached_tokens = min(sequence.cache.length, len(sequence.prompt))
        return True

    def _needs(self, sequence: Sequence) -> int:
        return self._model.footprint.bytes_for(sequence.length + min(sequence.reply.room, _HEADROOM_TOKENS))

    def _reserved(self) -> int:
        checkpoints = checkpoint_bytes(sequence.cache for sequence in self.running)
        return checkpoints + sum(map(self._needs, self.running))


def _entry(sequence: Sequence) -> Entry:
    length = sequence.cache.length
    return Entry(
        sequence.tokens(0, length), sequence.cache, min(length, max(sequence.reply.job.marks, default=0))
    )
