"""A real MLX module that steers its logits, so that the real engine runs under a chosen reply."""

from functools import lru_cache

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache

OPENER = "<|im_start|>assistant\n"
_STEERED = 80  # The last tokens of a run; logits are never asked for further back.


class ScriptedModel(nn.Module):
    """`script(prompt)` gives the text that follows the prompt's last `opener`, after which comes EOS.

    The model's only memory is its KV cache, which holds the token ids, so a wrong undo or a mixed-up
    batch shows as a wrong reply. Once the reply has left the script, the model ends its turn.
    """

    def __init__(self, vocabulary, script, opener=OPENER):
        super().__init__()
        self.model = _Trunk(vocabulary, script, opener)
        self._width = len(vocabulary)
        self._floor = mx.random.normal((self._width,), key=mx.random.key(0))

    def make_cache(self):
        return [KVCache()]

    def __call__(self, inputs, cache=None):
        return 40.0 * (self.model(inputs, cache) == mx.arange(self._width)) + self._floor


class _Trunk(nn.Module):
    def __init__(self, vocabulary, script, opener):
        super().__init__()
        self.embedding = nn.Embedding(1, 1)
        self.steer = _Steer(vocabulary, script, opener)

    def __call__(self, inputs, cache=None):
        return self.steer(inputs[..., None].astype(mx.float32), cache[0])


class _Steer(nn.Module):
    def __init__(self, vocabulary, script, opener):
        super().__init__()
        self._vocabulary, self._opener = vocabulary, opener.encode()
        self._plan = lru_cache(256)(lambda prompt: self._spell_out(script(prompt.decode(errors="replace"))))

    def __call__(self, x, cache=None):
        keys, _ = cache.update_and_fetch(x[:, None], x[:, None])
        ids, steered = keys[0, 0, :, 0].astype(mx.int32).tolist(), min(x.shape[1], _STEERED)
        text, targets = self._vocabulary.spell(ids[:-steered]), [0] * (x.shape[1] - steered)
        for token in ids[-steered:]:
            text += self._vocabulary.pieces[token]
            targets.append(self._next(text))
        return mx.array(targets, mx.float32)[None, :, None]

    def _spell_out(self, reply):
        tokens, at = {}, 0
        for token in self._vocabulary.encode(reply):
            tokens[at] = token
            at += len(self._vocabulary.pieces[token])
        return reply.encode(), tokens

    def _next(self, text):
        before, opener, written = text.rpartition(self._opener)
        reply, tokens = self._plan(before + opener) if opener else (b"", {})
        if written == reply or not reply.startswith(written):
            return max(self._vocabulary.eos)
        if len(written) in tokens:
            return tokens[len(written)]
        return self._vocabulary.encode(reply[len(written) :][:40].decode(errors="ignore") or " ")[0]
