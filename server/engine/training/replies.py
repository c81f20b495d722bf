"""Has the model answer many prompts at once, and keeps what a head learns from."""

import math
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_fill.configs.errors import UserError
from mlx_fill.server.engine.heads.target import Target
from mlx_fill.server.engine.stock.lockstep import Lockstep

REPLY_TOKENS = 144
PROMPT_TOKENS = 512  # A longer prompt loses its middle.
KEPT_PROMPT_TOKENS = 40  # How much of a prompt's end the head sees in training.
CHOICES = 8  # How many of the model's likeliest tokens are kept for each position.
_OPENING_TOKENS = 128
_PASS_TOKENS = 512
_GROUPS = 64
_RUNNING_SHARE = 0.9  # Ended sequences leave in groups, since leaving copies the caches.
_HALF_MAX = 65_504
_CACHE_STEP = 256  # mlx-lm's caches grow by this many tokens.


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """The end of a prompt and its reply. Each array has an entry for each token that the model read."""

    following: NDArray[np.int32]  # The token that came next.
    hidden: NDArray[np.float16]
    choices: NDArray[np.int32]  # The likeliest next tokens, best first.
    logits: NDArray[np.float32]  # Of those choices.
    start: int  # The first entry whose following token is the model's own.

    def __len__(self) -> int:
        return len(self.following)

    @property
    def nbytes(self) -> int:
        return self.following.nbytes + self.hidden.nbytes + self.choices.nbytes + self.logits.nbytes


class Writer:
    """All sequences of a batch advance together: each reads its prompt while it has some, then writes."""

    def __init__(self, target: Target, eos: Collection[int]) -> None:
        self._target, self._eos = target, eos
        self._batches = 0
        tokens, cache = mx.array([[5, 6, 7, 8]]), Lockstep(target.module)
        true = target.module(tokens, cache=Lockstep(target.module).layers).astype(mx.float32)
        try:
            plain = target.logits(target.trunk(tokens, cache=cache.layers)).astype(mx.float32)
            fits = mx.array_equal(
                mx.take_along_axis(true, plain.argmax(-1)[..., None], -1)[..., 0], true.max(-1)
            )
        except (TypeError, ValueError):
            fits = mx.array(False)
        if not fits:
            raise UserError(
                "This architecture cannot have a draft head: its logits need more than its LM head."
            )
        self.logit_scale = float((true * plain).sum() / (plain * plain).sum())
        self._step_bytes = sum(array.nbytes for array in cache.arrays())

    def sequence_bytes(self, prompt_tokens: int) -> int:
        """An upper bound for what one more sequence in a batch takes."""
        steps = math.ceil((min(prompt_tokens, PROMPT_TOKENS) + REPLY_TOKENS) / _CACHE_STEP)
        return steps * self._step_bytes + 12 * self._target.vocabulary_size

    def write(
        self, prompts: Sequence[Sequence[int]], temperatures: Sequence[float], goes_on: Callable[[int], bool]
    ) -> list[Example]:
        """`goes_on` is told how many tokens each pass wrote, and may cut the replies short."""
        everyone = [_Unfinished(prompt, heat) for prompt, heat in zip(prompts, temperatures, strict=True)]
        key = mx.random.key(self._batches)
        self._batches += 1
        shortest = min(one.prompt_tokens for one in everyone)
        shared = min(len(os.path.commonprefix([one.tokens for one in everyone])), shortest - 1)
        cache, batch, position, written = Lockstep(self._target.module), everyone, 0, 0
        while batch and goes_on(written):
            # What all prompts open with is read once, and then its cache is copied.
            readers, known = (batch[:1], shared) if position < shared else (batch, shortest - 1)
            end = max(position + 1, min(known, position + _PASS_TOKENS // len(readers)))
            tokens = mx.array([one.tokens[position:end] for one in readers])
            hidden = self._target.trunk(tokens, cache=cache.layers)
            key, noise_key = mx.random.split(key)
            heats = mx.array([[one.temperature] for one in readers])
            noise = heats * mx.random.gumbel((len(readers), CHOICES), key=noise_key)
            outputs = self._choose(hidden, noise, writes=end >= shortest)
            mx.eval(outputs, cache.arrays())
            arrays = [np.array(output) for output in outputs]
            written = sum(
                one.advance(end, self._eos, *(array[row % len(readers)] for array in arrays))
                for row, one in enumerate(batch)
            )
            position = end
            running = [row for row, one in enumerate(batch) if not one.ended]
            if position == shared:
                cache.select(mx.zeros(len(batch), mx.int32))
            elif len(running) <= _RUNNING_SHARE * len(batch):
                batch = [batch[row] for row in running]
                if batch:
                    cache.select(mx.array(running))
        return [one.reply() for one in everyone if one.written > 1]

    def _choose(self, hidden: mx.array, noise: mx.array, writes: bool) -> tuple[mx.array, ...]:
        """Each sequence's next token, then its hidden states, choices and their logits for every token."""
        count, width, _ = hidden.shape
        stored = mx.clip(hidden.astype(mx.float32), -_HALF_MAX, _HALF_MAX).astype(mx.float16)
        if not writes:
            blank = mx.zeros((count, width, CHOICES), mx.int32)
            return blank[:, 0, 0], stored, blank, blank.astype(mx.float32)
        # The best token of each group stands in for a top-k, which on a CPU would cost half a pass.
        logits = self._target.logits(hidden[:, 0])
        logits = mx.pad(logits, [(0, 0), (0, -logits.shape[1] % _GROUPS)], constant_values=-math.inf)
        ids = logits.reshape(count, -1, _GROUPS).argmax(1).astype(mx.int32) * _GROUPS + mx.arange(_GROUPS)
        scores = mx.take_along_axis(logits, ids, 1).astype(mx.float32) * self.logit_scale
        order = mx.argsort(-scores, 1)[:, :CHOICES]
        ids, scores = mx.take_along_axis(ids, order, 1), mx.take_along_axis(scores, order, 1)
        picked = (scores + noise).argmax(1, keepdims=True)
        return mx.take_along_axis(ids, picked, 1)[:, 0], stored, ids[:, None], scores[:, None]


class _Unfinished:
    def __init__(self, prompt: Sequence[int], temperature: float) -> None:
        self.tokens = list(prompt)
        if len(prompt) > PROMPT_TOKENS:
            del self.tokens[_OPENING_TOKENS : _OPENING_TOKENS - PROMPT_TOKENS]
        self.prompt_tokens, self.temperature = len(self.tokens), temperature
        self.written = 0
        self.ended = False
        self._passes: list[Sequence[NDArray[Any]]] = []

    def advance(self, read: int, eos: Collection[int], drawn: int, *entries: NDArray[Any]) -> bool:
        """Take the outcome of a pass that ended at token `read`. Says whether the reply grew."""
        if read >= self.prompt_tokens:
            self.tokens.append(int(drawn))  # An ended sequence needs tokens too, until it leaves the batch.
        if self.ended or read < self.prompt_tokens - KEPT_PROMPT_TOKENS:
            return False
        self._passes.append(entries)
        if read < self.prompt_tokens:
            return False
        self.written += 1
        self.ended = self.tokens[-1] in eos or self.written == REPLY_TOKENS
        return True

    def reply(self) -> Example:
        start = min(self.prompt_tokens - 1, KEPT_PROMPT_TOKENS)
        length = start + self.written
        hidden, choices, logits = (
            np.concatenate(parts)[-length:] for parts in zip(*self._passes, strict=True)
        )
        following = np.array(self.tokens[: self.prompt_tokens + self.written][-length:], np.int32)
        return Example(following, hidden, choices, logits, start)
