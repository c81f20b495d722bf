"""The parts of a loaded model that its head shares."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import mlx.core as mx
import mlx.nn as nn

from mlx_fill.configs.errors import UserError

_EMBEDDINGS = (nn.Embedding, nn.QuantizedEmbedding)
_LINEARS = (nn.Linear, nn.QuantizedLinear)
_BY_TOKEN = ("weight", "scales", "biases", "bias")  # An LM head's arrays that have a row for each token.


@dataclass(frozen=True, eq=False)
class Target:
    """Not a module, so that a head can hold it without the model's weights counting as the head's."""

    module: nn.Module
    text_model: nn.Module  # The trunk and the LM head, without a multimodal wrapper.
    trunk: nn.Module  # From tokens to the hidden states after the final norm.
    embedding: nn.Module
    output: nn.Module  # The LM head, or the embedding where the two are tied.

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        """Goes by structure, since architectures name these parts differently."""
        parents = [module]
        while parents:
            for parent in parents:
                for trunk in _children(parent):
                    if embeddings := _children(trunk, _EMBEDDINGS):
                        embedding = max(embeddings, key=_rows)
                        outputs = [
                            one for one in _children(parent, _LINEARS) if _rows(one) == _rows(embedding)
                        ]
                        return cls(module, parent, trunk, embedding, (outputs or [embedding])[0])
            parents = [child for parent in parents for child in _children(parent)]
        raise UserError("This architecture cannot have a draft head: it does not show its hidden states.")

    @property
    def architecture(self) -> str:
        """The name of the file in mlx-lm that has the trunk."""
        return str(self.trunk.__init__.__module__).rpartition(".")[2]

    @property
    def vocabulary_size(self) -> int:
        return _rows(self.output)

    @property
    def hidden_size(self) -> int:
        return int(self.embedding(mx.array([0])).shape[-1])

    @property
    def dtype(self) -> mx.Dtype:
        dtype: mx.Dtype = self.embedding(mx.array([0])).dtype
        return dtype

    def logits(self, hidden: mx.array) -> mx.array:
        """Without the scale or cap that some architectures apply afterwards."""
        return _as_linear(self.output)(hidden)

    def logits_of(self, tokens: mx.array) -> Callable[[mx.array], mx.array]:
        """Like `logits`, for some tokens only."""
        part = copy.copy(self.output)
        part.update({name: part[name][tokens] for name in _BY_TOKEN if part.get(name) is not None})
        mx.eval(part.parameters())
        return _as_linear(part)


def _as_linear(table: nn.Module) -> Callable[[mx.array], mx.array]:
    call: Callable[[mx.array], mx.array] = (
        table.as_linear if isinstance(table, _EMBEDDINGS) else table.__call__
    )
    return call


def _children(module: nn.Module, kinds: type | tuple[type, ...] = nn.Module) -> list[nn.Module]:
    return [child for child in module.values() if isinstance(child, kinds)]


def _rows(table: nn.Module) -> int:
    return int(table.weight.shape[0])
