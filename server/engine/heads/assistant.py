"""Gemma 4's assistants: a few narrow layers that attend to the model's own caches."""

from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_fill.server.engine.heads.head import Head, States
from mlx_fill.server.engine.heads.target import Target
from mlx_fill.server.engine.stock import head_layers


class Assistant(Head):
    def __init__(self, target: Target, config: Mapping[str, Any]) -> None:
        super().__init__(target)
        text = config["text_config"]
        width = text["hidden_size"]
        self.pre_projection = nn.Linear(2 * target.hidden_size, width, bias=False)
        self.post_projection = nn.Linear(width, target.hidden_size, bias=False)
        self.embed_tokens = nn.Embedding(target.vocabulary_size, width)
        self.layers = head_layers.gemma_layers(text)
        self.norm = nn.RMSNorm(width, text.get("rms_norm_eps", 1e-6))
        self.masked_embedding = None
        if config.get("use_ordered_embeddings"):
            self.masked_embedding = _Clusters(width, target.vocabulary_size, config)
        # Each layer reads the last of the model's layers that is of its kind and has a cache.
        cached = target.trunk.layers[: len(target.text_model.make_cache())]
        last = {layer.layer_type: number for number, layer in enumerate(cached)}
        self.sources = tuple(last[layer.layer_type] for layer in self.layers)

    def view(self, own: list[Any], model_caches: Sequence[Any]) -> list[Any]:
        window = self.target.trunk.window_size - 1  # The token being read has a place in it, but no key.
        return [
            head_layers.Borrowed(model_caches[source], window if layer.self_attn.is_sliding else None)
            for layer, source in zip(self.layers, self.sources, strict=True)
        ]

    def __call__(self, tokens: mx.array, hidden: mx.array, cache: list[Any]) -> States:
        embedded = self.target.embedding(tokens) * self.target.trunk.embed_scale
        x = self.pre_projection(mx.concatenate([embedded, hidden], -1))
        for layer, borrowed in zip(self.layers, cache, strict=True):
            x = layer(x, None, borrowed)[0]
        x = self.norm(x)
        return States(self.post_projection(x), x)

    def logits(self, readout: mx.array) -> tuple[mx.array, mx.array]:
        """Its LM head is its own and narrow, so `use_tokens` has no effect on it."""
        if self.masked_embedding is None:
            logits = self.embed_tokens.as_linear(readout)
            return logits, mx.broadcast_to(mx.arange(logits.shape[-1]), logits.shape)
        tokens = self.masked_embedding(readout)
        return (self.embed_tokens(tokens) @ readout[..., None])[..., 0], tokens

    def use_tokens(self, tokens: mx.array) -> None:
        pass


class _Clusters(nn.Module):  # type: ignore[misc]
    """Names the tokens that are worth a logit: those of the clusters that score best."""

    def __init__(self, width: int, vocabulary_size: int, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.centroids = nn.Linear(width, config.get("num_centroids", 2048), bias=False)
        self.token_ordering = mx.zeros(vocabulary_size, mx.int32)
        self._best: int = config.get("centroid_intermediate_top_k", 32)

    def __call__(self, readout: mx.array) -> mx.array:
        scores = self.centroids(readout)
        best = mx.argpartition(-scores, self._best - 1)[..., : self._best]
        return self.token_ordering.reshape(scores.shape[-1], -1)[best].flatten(-2).astype(mx.int32)


def assistant_head(
    target: Target, config: Mapping[str, Any], tensors: dict[str, mx.array]
) -> tuple[Head, dict[str, mx.array]]:
    """The head, and the tensors under its names."""
    weights = {
        name.removeprefix("model."): t for name, t in tensors.items() if not name.startswith("lm_head.")
    }
    return Assistant(target, config), weights
