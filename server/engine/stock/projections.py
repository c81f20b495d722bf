"""Lets a module that is called once for each group still read its weights only once a pass."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_fill.server.engine.stock.each import Group
from mlx_fill.server.engine.stock.hooks import Call, holding, intercept

_SHARE: ContextVar["Share | None"] = ContextVar("share", default=None)


@dataclass(slots=True)
class Share:
    """A module's input, or one group's part of it, with the projections that have been made of it."""

    x: mx.array
    projected: dict[int, mx.array] = field(default_factory=dict)  # By the `id` of the linear layer.
    source: tuple["Share", Group] | None = None  # What it was taken from.
    last: tuple[nn.Module, mx.array, mx.array] | None = None  # The latest other layer, its input and output.

    def arrays(self) -> list[mx.array]:
        return [self.x, *self.projected.values()]

    def part(self, group: Group) -> "Share":
        return Share(group.take(self.x), source=(self, group))

    def map(self, change: Callable[[mx.array], mx.array]) -> "Share":
        return Share(change(self.x), {key: change(array) for key, array in self.projected.items()})

    def run(self, call: Call, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with holding(_SHARE, self):
            return call(module, self.x, *args, **kwargs)

    def projection(self, stock: Call, linear: nn.Module) -> mx.array:
        if id(linear) not in self.projected:
            if self.source:
                whole, group = self.source
                self.projected[id(linear)] = group.take(whole.projection(stock, linear))
            else:
                self.projected[id(linear)] = stock(linear, self.x)
        return self.projected[id(linear)]


def share_projections(module: nn.Module) -> None:
    for child in module.modules():
        if isinstance(child, nn.Linear | nn.QuantizedLinear):
            intercept(child, _project)


def joined(groups: Sequence[Group], shares: Sequence[Share], outputs: Sequence[mx.array]) -> mx.array:
    """The groups' outputs as (1, the pass's tokens, size)."""

    def join(batches: Sequence[mx.array]) -> mx.array:
        return mx.concatenate([g.flatten(batch) for g, batch in zip(groups, batches, strict=True)], axis=1)

    lasts = [s.last for s, output in zip(shares, outputs, strict=True) if s.last and s.last[2] is output]
    if len(lasts) < len(shares):
        return join(outputs)
    # Every output came straight from the output projection: drop those unevaluated, and project once.
    projected: mx.array = lasts[0][0](join([x for _, x, _ in lasts]))
    return projected


def _project(stock: Call, linear: nn.Module, x: mx.array, *rest: Any) -> Any:
    share = _SHARE.get()
    if share is None or rest:
        return stock(linear, x, *rest)
    if x is share.x:
        return share.projection(stock, linear)
    share.last = (linear, x, stock(linear, x))
    return share.last[2]
