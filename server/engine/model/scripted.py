"""An MLX module that steers its logits, so that a known reply can be replayed through the real engine."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_fill.fill.vocabulary import Vocabulary
from mlx_fill.server.engine.stock.states import KVCache

# From all the text so far to (the reply that it is in, the part of that reply already written).
Script = Callable[[bytes], tuple[str, bytes]]

_STEERED = 80  # The last tokens of a run; logits are never wanted further back.


def by_prompt(replies: dict[str, str]) -> Script:
    """A script from whole prompts to their replies. The dict may change between requests."""

    encode = lru_cache(16)(str.encode)  # Prompts are long, and the script is asked at every token.

    def script(text: bytes) -> tuple[str, bytes]:
        prompt = max((p for p in list(replies) if text.startswith(encode(p))), key=len, default="")
        return replies.get(prompt, ""), text[len(encode(prompt)) :]

    return script


class ScriptedModel(nn.Module):  # type: ignore[misc]
    """Writes its script's reply, then EOS. Once the text has left the script, it ends the turn.

    Its only memory is its KV cache, which holds the token ids, so a wrong undo shows as a wrong reply.
    """

    def __init__(self, vocabulary: Vocabulary, script: Script) -> None:
        super().__init__()
        self.model = _Trunk(vocabulary, script)
        self._floor = mx.random.normal((len(vocabulary),), key=mx.random.key(0))

    def make_cache(self) -> list[Any]:
        return [KVCache()]

    def __call__(self, inputs: mx.array, cache: list[Any]) -> mx.array:
        targets = self.model(inputs, cache).astype(mx.int32)
        floor = mx.broadcast_to(self._floor, (*targets.shape[:-1], self._floor.size))
        # One copy of the floor is all the work that grows with the vocabulary.
        return mx.put_along_axis(floor, targets, self._floor[targets] + 40.0, axis=-1)


class _Trunk(nn.Module):  # type: ignore[misc]
    def __init__(self, vocabulary: Vocabulary, script: Script) -> None:
        super().__init__()
        self.embedding = nn.Embedding(1, 1)  # Marks this module as the trunk.
        self.steer = _Steer(vocabulary, script)

    def __call__(self, inputs: mx.array, cache: list[Any]) -> mx.array:
        return self.steer(inputs[..., None].astype(mx.float32), cache[0])


class _Speller:
    """Spells only the tokens that differ from last time's, since a context is long and changes at its end."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._last = np.zeros(0, np.int32), b""

    def spell(self, ids: np.ndarray) -> bytes:
        old, text = self._last
        size = min(len(ids), len(old))
        differing = np.flatnonzero(ids[:size] != old[:size])
        same = int(differing[0]) if differing.size else size
        dropped, added = (self._vocabulary.spell(each[same:].tolist()) for each in (old, ids))
        self._last = ids, text[: len(text) - len(dropped)] + added
        return self._last[1]


class _Steer(nn.Module):  # type: ignore[misc]
    n_heads = 0  # It holds no attention scores, so a long prompt need not be read in narrow passes.

    def __init__(self, vocabulary: Vocabulary, script: Script) -> None:
        super().__init__()
        self._vocabulary = vocabulary
        self._script = script
        self._speller = _Speller(vocabulary)
        self._tokens_at = lru_cache(256)(self._spell_out)

    def __call__(self, x: mx.array, cache: Any) -> mx.array:
        keys, _ = cache.update_and_fetch(x[:, None], x[:, None])
        ids = np.array(keys[0, 0, :, 0], np.int32)
        steered = min(x.shape[1], _STEERED)
        text, targets = self._speller.spell(ids[:-steered]), [0] * (x.shape[1] - steered)
        for token in ids[-steered:].tolist():
            text += self._vocabulary.pieces[token]
            targets.append(self._next(text))
        return mx.array(targets, mx.float32)[None, :, None]

    def _spell_out(self, reply: str) -> dict[int, int]:
        tokens, at = {}, 0
        for token in self._vocabulary.encode(reply):
            tokens[at] = token
            at += len(self._vocabulary.pieces[token])
        return tokens

    def _next(self, text: bytes) -> int:
        reply, written = self._script(text)
        rest = reply.encode().removeprefix(written)
        if not rest or not reply.encode().startswith(written):
            return max(self._vocabulary.eos)
        token = self._tokens_at(reply).get(len(written))
        return (
            self._vocabulary.encode(rest[:40].decode(errors="ignore") or " ")[0] if token is None else token
        )
