"""A reply joined to its cache: builds its run for a pass, and settles what the pass gave."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, cast

import mlx.core as mx
import numpy as np

from mlx_fill.fill.guess import Guess
from mlx_fill.fill.guesser import MAX_WIDTH
from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.parsers.events import Section
from mlx_fill.server.engine.cache.cache import Cache
from mlx_fill.server.engine.model.model import UNDO_TOKENS, Model, Segment
from mlx_fill.server.engine.step.sampler import Sampler
from mlx_fill.server.reply.reply import Job, Reply
from mlx_fill.server.values.generation import Logprob, Mark, Token, Update

logger = logging.getLogger(__name__)

_RECENT_TOKENS = 48  # Between rolling checkpoints of a reply.
_CALM_STEPS = 3  # Plain steps in a row before a sequence may be pipelined.


@dataclass(frozen=True, slots=True)
class _Draw:
    """A pass's samples, possibly still being computed. Row i follows the first i guesses."""

    guess: Guess
    ids: mx.array
    scores: mx.array
    logprobs: mx.array | None


class Sequence:
    cache: Cache  # Set when the sequence is admitted.

    def __init__(self, job: Job, cancelled: threading.Event, model: Model, vocabulary: Vocabulary) -> None:
        self.reply = Reply(job, vocabulary)
        self.cancelled = cancelled
        self.failed = False
        self.prompt = np.array(job.prompt, np.int32)
        self.marks = dict(job.marks)  # Prompt positions that get a checkpoint.
        self.draw: _Draw | None = None
        self.draft_cache: Cache | None = None
        self._model = model
        self._vocabulary = vocabulary
        self.sampler = Sampler(job.sampling, job.prompt, model.width)
        self._pass_start = 0
        self._calm_steps = 0
        self._checkpointed = len(job.prompt)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.reply.written)

    @property
    def backlog(self) -> int:
        """Known tokens that have not been through the model."""
        return self.length - self.cache.length

    @property
    def over(self) -> bool:
        return self.failed or self.reply.finish is not None or self.cancelled.is_set()

    @property
    def calm(self) -> bool:
        """Whether the next pass may start before this one's token is read."""
        position = self.reply.position
        in_markup = position.section is Section.CALL and position.key is None
        overridable = self.reply.job.constraint is not None and not self._model.undoes
        steady = self._calm_steps >= _CALM_STEPS and self.reply.room > 1
        return self.draw is not None and steady and not (in_markup or overridable)

    def tokens(self, start: int = 0, end: int | None = None) -> np.ndarray:
        end = self.length if end is None else end
        written = self.reply.written[max(0, start - len(self.prompt)) : max(0, end - len(self.prompt))]
        return np.concatenate([self.prompt[start:end], np.array(written, np.int32)])

    def chunk(self, budget: int) -> int:
        """How many known tokens to feed next."""
        start, width = self.cache.length, min(self.backlog, budget)
        if self.cache.stateful and (width > UNDO_TOKENS // 2 or not self._model.undoes):
            # The state inside such a run cannot be recovered, so the run ends where one is wanted.
            width = min([width, *(mark - start for mark in self.marks if mark > start)])
        return width

    def can_carry(self, width: int) -> bool:
        """Whether a run of this many known tokens may go on with tokens that might be undone."""
        recorded = width + MAX_WIDTH <= UNDO_TOKENS or not self.cache.stateful
        return self._model.undoes and recorded and width >= self.backlog

    def awaited(self, width: int) -> Guess:
        """Asserted tokens that wait for their log probabilities. They ride like a guess that is sure."""
        if not (self.reply.due and self.can_carry(width)):
            return Guess()
        return Guess(list(self.reply.due)).cut(max(min(self.reply.room, MAX_WIDTH) - 1, 0))

    def fail(self, message: str) -> None:
        if not self.failed:
            self.failed, self.draw = True, None
            self.reply.job.deliver(Update(self.reply.job.choice, error=message))

    @contextmanager
    def contained(self) -> Iterator[None]:
        """A fault in one sequence's parser, grammar, fill or sampler is that sequence's alone."""
        try:
            yield
        except Exception as error:
            logger.exception("A reply failed.")
            self.fail(f"Generation failed: {error}")

    def run(self, width: int, guess: Guess) -> Segment:
        """With an unread draw, the run is that one token, whatever it turns out to be."""
        start = self._pass_start = self.cache.length
        if self.draw:
            run = Segment(self.cache, self.draw.ids, 1)
        else:
            tokens = mx.array([*self.tokens(start, start + width).tolist(), *guess.tokens])
            run = Segment(self.cache, tokens, len(guess.tokens) + 1 if width == self.backlog else 0)
        passes = self.reply.tally.passes
        passes[run.tokens.size] = passes.get(run.tokens.size, 0) + 1
        return run

    def catch_up(self) -> bool:
        """Read the token that the current pass ran ahead on. True if that pass's logits are of use."""
        assert self.draw is not None
        sampled, before = self.draw.ids.item(), len(self.reply.written)
        self._write_draw()
        if self._model.undoes and (self.reply.written[before] != sampled or self.reply.finish):
            self.cache.rewind(self._pass_start)
        return not self.backlog and not self.reply.finish

    def sample(self, logits: mx.array, guess: Guess) -> list[mx.array]:
        """Returns the arrays to evaluate."""
        written = self.reply.written
        scores = self.sampler.adjust(logits, written, guess.tokens)
        logprobs = None
        if self.reply.job.sampling.top_logprobs is not None:
            logprobs = logits.astype(mx.float32)
            logprobs = logprobs - mx.logsumexp(logprobs, axis=-1, keepdims=True)
        self.draw = _Draw(guess, self.sampler.sample(scores, len(written)), scores, logprobs)
        self._calm_steps = 0 if guess.tokens else self._calm_steps + 1
        return [self.draw.ids] if logprobs is None else [self.draw.ids, logprobs]

    def settle(self) -> None:
        """Write the draw's tokens, and undo the guesses that were wrong."""
        if self.draw:
            guessed = len(self.draw.guess.tokens)
            self.cache.rewind(self.cache.length - guessed + self._write_draw())

    def keep_marks(self) -> None:
        """Checkpoint the prompt's marks that the last pass went through."""
        for position in [mark for mark in self.marks if self._pass_start < mark <= self.cache.length]:
            self.cache.checkpoint(position, self.marks.pop(position))
            self.cache.evaluate_checkpoints()

    def _write_draw(self) -> int:
        """Each position takes the token that it would have taken alone. Returns how many guesses held."""
        draw, self.draw = self.draw, None
        assert draw is not None
        if not self.reply.room:
            self.reply.end_unwritten()
            return 0
        reply, guess, section = self.reply, draw.guess, self.reply.position.section
        start, sources = self.length, list(guess.sources)
        held = 0
        for row, token in enumerate(cast(list[int], draw.ids.tolist())):
            origin: Literal["asserted", "guessed", "decoded"] = "decoded"
            if reply.due:
                token, origin = reply.due[0], "asserted"
            elif reply.job.constraint and not reply.allows(token):
                token = self.sampler.sample_within(
                    draw.scores[row], len(reply.written), reply.job.constraint.overrule(token)
                )
            holds = row < len(guess.tokens) and token == guess.tokens[row]
            if holds and origin == "asserted":
                sources[row : row + 1] = [""]
            elif holds:
                origin = "guessed"
                reply.tally.accepted[sources[row]] = reply.tally.accepted.get(sources[row], 0) + 1
            reply.write(self._token(token, origin, draw, row))
            held += holds
            if reply.finish or not holds:
                break
        for source in filter(None, sources):
            reply.tally.guessed[source] = reply.tally.guessed.get(source, 0) + 1
        reply.write_due()
        if reply.due or self.length > start + 1:
            self._calm_steps = 0
        if self.cache.stateful and not reply.finish:
            self._keep_reply_state(start, reply.position.section is not section)
        return held

    def _keep_reply_state(self, position: int, new_section: bool) -> None:
        due = new_section or position - self._checkpointed >= _RECENT_TOKENS
        back = self.cache.length - position
        if due and position > len(self.prompt) and (not back or self._model.undoes):
            self.cache.checkpoint(position, Mark.SECTION if new_section else Mark.RECENT)
            self.cache.evaluate_checkpoints()
            self._checkpointed = position

    def _token(
        self, token: int, origin: Literal["asserted", "guessed", "decoded"], draw: _Draw, row: int
    ) -> Token:
        pieces = self._vocabulary.pieces
        if draw.logprobs is None:
            return Token(token, pieces[token], origin)
        logprobs = np.asarray(draw.logprobs)[row]
        count = min(self.reply.job.sampling.top_logprobs or 0, len(logprobs))
        best = (
            sorted(np.argpartition(-logprobs, count - 1)[:count], key=lambda i: -logprobs[i]) if count else []
        )
        top = tuple(Logprob(pieces[i], float(logprobs[i])) for i in best)
        return Token(token, pieces[token], origin, float(logprobs[token]), top)
