"""What the engine asks of a draft head."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_fill.server.engine.heads.target import Target


class States(NamedTuple):
    hidden: mx.array  # Takes the place of the model's hidden states at the next depth.
    readout: mx.array  # What `Head.logits` takes.


class Head(nn.Module):  # type: ignore[misc]
    """From the model's hidden state at token i, and token i + 1, a head guesses token i + 2.

    To go deeper, call it again with that guess and its own `States.hidden`. Only attention modules that
    take `cache` look across tokens, so several sequences can be packed into one call, as in the model.
    """

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target

    def make_cache(self) -> list[Any]:
        """Plain key-value caches for one sequence, possibly none. They gain an entry for each token."""
        return []

    def view(self, own: list[Any], model_caches: Sequence[Any]) -> list[Any]:
        """The `cache` to draft with, at every depth, until the model's next pass.

        A head without caches of its own reads the model's, which must hold no wrong guesses. It needs no
        prompt, and takes one token a call.
        """
        return own

    def __call__(self, tokens: mx.array, hidden: mx.array, cache: list[Any]) -> States:
        """`tokens` is (1, T). `hidden` is (1, T, H): for each token, the state that predicted it."""
        raise NotImplementedError

    def logits(self, readout: mx.array) -> tuple[mx.array, mx.array]:
        """Logits over part of the vocabulary, and the token of each in an array of the same shape."""
        logits = self._output(readout)
        return logits, mx.broadcast_to(self._tokens, logits.shape)

    def use_tokens(self, tokens: mx.array) -> None:
        """Guess among these distinct tokens only. Their rows of the model's LM head are copied."""
        self._tokens, self._output = tokens, self.target.logits_of(tokens)
