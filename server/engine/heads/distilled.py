"""The head that `mlx-fill train-head` makes, and the folder that it is stored in."""

from pathlib import Path
from typing import Any, Literal

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from pydantic import BaseModel, PositiveFloat, PositiveInt

from mlx_fill.server.engine.heads.head import Head, States
from mlx_fill.server.engine.heads.target import Target
from mlx_fill.server.engine.stock import head_layers
from mlx_fill.server.engine.stock.states import KVCache

MODEL_TYPE = "mlx_fill_head"
FORMAT_VERSION = 1
_SIGNATURE_TOKENS = (300, 1900, 100)  # Past the control tokens and bytes, which may be untrained.
_SIGNATURE_SIMILARITY = 0.8  # A 4-bit copy's is near 1, and an unrelated model's is near 0.


class DistilledConfig(BaseModel):
    model_type: Literal["mlx_fill_head"] = "mlx_fill_head"
    format_version: Literal[1] = 1
    model: str  # The name of the one that it was trained on.
    width: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt
    mlp_width: PositiveInt
    window: PositiveInt  # It attends no further back than it did in training.
    tokens: PositiveInt  # How many it guesses among.
    logit_scale: PositiveFloat
    acceptance: list[float] = []  # On held-out replies, cumulative by depth.


class DistilledHead(Head):
    """One Llama layer, whatever the model's own architecture. It works on standardised states, since
    a few of a model's dimensions are far larger than the rest and would slow its learning.
    """

    def __init__(self, target: Target, config: DistilledConfig) -> None:
        super().__init__(target)
        self.config = config
        size = target.hidden_size
        self.enter = nn.Linear(2 * size, config.width, bias=False)
        self.layer = head_layers.llama_layer(config.width, config.heads, config.kv_heads, config.mlp_width)
        self.norm = nn.RMSNorm(config.width)
        self.leave = nn.Linear(config.width, size, bias=False)
        self.embedding_mean, self.hidden_mean = mx.zeros(size), mx.zeros(size)
        self.embedding_spread, self.hidden_spread = mx.ones(size), mx.ones(size)
        self.tokens = mx.arange(config.tokens)
        self.signature = _signature(target)
        self.freeze(recurse=False)

    def make_cache(self) -> list[Any]:
        return [KVCache()]

    def __call__(self, tokens: mx.array, hidden: mx.array, cache: list[Any]) -> States:
        embedded = (self.target.embedding(tokens) - self.embedding_mean) / self.embedding_spread
        x = self.enter(mx.concatenate([embedded, (hidden - self.hidden_mean) / self.hidden_spread], -1))
        x = self.layer(x, head_layers.causal_mask(x, cache[0], self.config.window), cache[0])
        hidden = self.leave(self.norm(x)) * self.hidden_spread + self.hidden_mean
        return States(hidden, hidden * self.config.logit_scale)

    def is_for_target(self) -> bool:
        """Whether it was trained on this model, or on a quantised or fine-tuned copy."""
        stored, actual = self.signature.astype(mx.float32), _signature(self.target)
        known = self.tokens.max() < self.target.vocabulary_size
        return bool(known) and bool((stored * actual).sum() > _SIGNATURE_SIMILARITY)

    def save(self, folder: Path) -> None:
        """Each file is replaced whole, so that a crash leaves the earlier head."""
        unfinished = folder / "unfinished.tmp"
        with unfinished.open("wb") as file:
            mx.save_safetensors(file, dict(tree_flatten(self.parameters())))
        unfinished.replace(folder / "model.safetensors")
        unfinished.write_text(self.config.model_dump_json(indent=2) + "\n", encoding="utf-8")
        unfinished.replace(folder / "config.json")


def _signature(target: Target) -> mx.array:
    """A few of the model's embeddings, as one vector of length 1."""
    tokens = mx.arange(*_SIGNATURE_TOKENS) % target.vocabulary_size
    rows: mx.array = target.embedding(tokens).astype(mx.float32)
    rows -= rows.mean(0)
    return rows / mx.linalg.norm(rows)
