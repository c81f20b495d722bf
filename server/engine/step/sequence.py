"""A request that has a cache: makes its segment of a pass, and commits what the pass gave."""

from dataclasses import dataclass
from os.path import commonprefix
from typing import cast

import mlx.core as mx
import numpy as np

from mlx_fill.fill.guess import Guess
from mlx_fill.server.engine.cache.cache import Cache
from mlx_fill.server.engine.model.model import Model, Segment
from mlx_fill.server.engine.step.request import Request
from mlx_fill.server.engine.step.sampler import Sampler
from mlx_fill.server.values.generation import Logprob, Mark, Origin, Token
from mlx_fill.server.values.input import Tile

_RECENT_TOKENS = 32  # Between rolling checkpoints of a reply.


@dataclass(frozen=True, slots=True)
class Draw:
    """One sequence's samples, possibly still being computed. Sample i follows the first i guesses."""

    known: int  # The tokens before the first sample.
    guess: Guess
    ids: mx.array
    scores: mx.array
    logprobs: mx.array | None

    def arrays(self) -> list[mx.array]:
        return [self.ids] if self.logprobs is None else [self.ids, self.logprobs]


class Sequence:
    def __init__(self, request: Request, cache: Cache, model: Model, held_bytes: int = 0) -> None:
        """`held_bytes` is the size of the cache that this one was forked from, which it keeps alive."""
        self.request = request
        self.reply = request.reply
        self.cache = cache
        self.sampler = Sampler(request.job.sampling, request.job.input.ids.tolist(), model.width)
        self.held_bytes = held_bytes  # As last measured.
        self.started = False  # Whether it has been in a pass. Until then it has allocated nothing.
        self.passes_missed = 0  # Since it was last in one.
        self.copying = False  # Whether its last pass had a guess that held.
        self.features: dict[Tile, mx.array] = {}  # Of the tiles that it is about to read.
        self._tiles = request.job.input.tiles
        self._undoes = model.undoes
        self._checkpointed = len(request.job.input.ids)

    @property
    def backlog(self) -> int:
        """Known tokens that have not been through the model."""
        return self.request.length - self.cache.length

    def segment(self, width: int, guess: Guess) -> Segment:
        """The next `width` known tokens, and the guess after them."""
        start, length = self.cache.length, self.request.length
        tokens = mx.array([*self.request.ids(start, start + width).tolist(), *guess.tokens])
        logits = len(guess.tokens) + 1 if start + width == length else 0
        features = {tile: self.features[tile] for tile in self.tiles_ahead(width)}
        return Segment(self.cache, tokens, logits, length, self._tiles, features)

    def tiles_ahead(self, width: int) -> list[Tile]:
        """Those with a part in the next `width` tokens."""
        start = self.cache.length
        if not self._tiles or start >= self._tiles[-1].end:
            return []
        return [tile for tile in self._tiles if tile.overlaps(start, start + width)]

    def segment_after(self, unread: Draw) -> Segment:
        """The one token of a draw, whatever it turns out to be."""
        return Segment(self.cache, unread.ids, 1, tiles=self._tiles)

    def note_pass(self, width: int) -> None:
        """It has just been in a pass with this many tokens."""
        self.started, self.passes_missed = True, 0
        self.reply.tally.passes[width] = self.reply.tally.passes.get(width, 0) + 1
        marks, end = self.request.marks, self.cache.length
        self.features = {tile: rows for tile, rows in self.features.items() if tile.end > end}
        for position in sorted(mark for mark in marks if end - width < mark <= end):
            self.cache.checkpoint(position, marks.pop(position))

    def draw(self, logits: mx.array, guess: Guess) -> Draw:
        written = self.reply.written
        scores = self.sampler.adjust(logits, written, guess.tokens)
        logprobs = None
        if self.request.job.sampling.top_logprobs is not None:
            logprobs = logits.astype(mx.float32)
            logprobs = logprobs - mx.logsumexp(logprobs, axis=-1, keepdims=True)
        return Draw(self.request.length, guess, self.sampler.sample(scores, len(written)), scores, logprobs)

    def commit(self, draw: Draw) -> None:
        """Write the draw's tokens, and undo what the cache holds beyond them."""
        samples = cast(list[int], draw.ids.tolist())
        # If another pass has begun, it was given the first sample, as if that were a guess.
        fed = draw.guess.tokens or samples[: self.cache.length - draw.known]
        section, before = self.reply.position.section, len(self.reply.written)
        self._write(draw, samples)
        kept = self.reply.written[before:]
        # History may close the turn with another token, and some caches cannot go back once the pass is over.
        held = len(commonprefix([list(fed), kept[:-1] if self.reply.finish else kept]))
        if self.cache.stateful:
            self._checkpoint_reply(draw.known, kept[: held + 1], self.reply.position.section is not section)
        self.copying = bool(draw.guess.tokens and held)
        if self._undoes:
            self.cache.rewind(draw.known + held)

    def _write(self, draw: Draw, samples: list[int]) -> None:
        """Each position takes the token that it would have taken alone, up to the first wrong guess."""
        reply, guess = self.reply, draw.guess
        if not reply.room:
            return reply.end_unwritten()
        origins: list[Origin] = []
        for at, sample in enumerate(samples):
            token, asserted = self._choose(sample, draw.scores, at), bool(reply.due)
            holds = at < len(guess.tokens) and token == guess.tokens[at]
            origins.append("asserted" if asserted else "guessed" if holds else "decoded")
            reply.write(self._token(token, origins[-1], draw, at))
            if reply.finish or not holds:
                break
        reply.count_guess(guess, origins)
        return reply.write_due()

    def _choose(self, sample: int, scores: mx.array, at: int) -> int:
        reply, constraint = self.reply, self.request.job.constraint
        if reply.due:
            return reply.due[0]
        if constraint and not constraint.allows(sample):
            return self.sampler.sample_within(scores[at], len(reply.written), constraint.overrule(sample))
        return sample

    def _checkpoint_reply(self, start: int, tokens: list[int], new_section: bool) -> None:
        """The pass can give the state before each of these tokens, of which the first stands at `start`."""
        if new_section:
            self.cache.keep_recent_checkpoint()
        if start + len(tokens) - self._checkpointed <= _RECENT_TOKENS:
            return
        # Templates trim the space at the end of a section, so only a place before visible text is safe.
        vocabulary = self.reply.vocabulary
        safe = [
            position
            for position, token in enumerate(tokens, start)
            if vocabulary.pieces[token].strip() and token not in vocabulary.control_ids
        ]
        if safe and (self._undoes or safe[-1] == self.cache.length):
            self.cache.checkpoint(safe[-1], Mark.RECENT)
            self._checkpointed = safe[-1]

    def _token(self, token: int, origin: Origin, draw: Draw, at: int) -> Token:
        pieces = self.reply.vocabulary.pieces
        if draw.logprobs is None:
            return Token(token, pieces[token], origin)
        logprobs = np.asarray(draw.logprobs)[at]
        count = min(self.request.job.sampling.top_logprobs or 0, len(logprobs))
        best = np.argpartition(-logprobs, count - 1)[:count] if count else ()
        top = tuple(Logprob(pieces[i], float(logprobs[i])) for i in sorted(best, key=lambda i: -logprobs[i]))
        return Token(token, pieces[token], origin, float(logprobs[token]), top)
