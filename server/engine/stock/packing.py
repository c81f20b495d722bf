"""Runs several sequences through a stock model in one pass, each with a cache of its own.

The runs are joined to shape (1, T). Only the *mixers* (attention and recurrent modules) look across
tokens, so each runs its stock code once per sequence, unless `attention.py` can do better. Everything
else, including the mixers' own projections, runs once for all.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_fill.server.engine.stock.attention import joint_call
from mlx_fill.server.engine.stock.each import Each, pick
from mlx_fill.server.engine.stock.layers import RecurrentCache

Stock = Callable[..., Any]


@dataclass(slots=True)
class _Share:
    """The part of a mixer's input that belongs to one sequence."""

    whole: mx.array
    projected: dict[int, mx.array]  # Projections of the whole, shared by all sequences.
    start: int
    end: int
    part: mx.array = field(init=False)
    last: tuple[Stock, mx.array, mx.array] | None = None  # The latest other projection, its input and output.

    def __post_init__(self) -> None:
        self.part = self.whole[:, self.start : self.end]


class Packer:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.joins_attention = False
        self._widths: Sequence[int] = ()
        self._recorded: Sequence[bool] = ()
        self._rows: mx.array | None = None
        self._hidden: mx.array | None = None
        self._share: _Share | None = None
        mixers = [m for m in model.modules() if _takes_cache(m) and sum(map(_takes_cache, m.modules())) == 1]
        for mixer in mixers:
            for child in mixer.modules():
                if isinstance(child, nn.Linear | nn.QuantizedLinear):
                    _intercept(child, self._project)
            _intercept(mixer, partial(self._mix, joint_call(mixer)))
        # The trunk is the innermost module with the embedding and all layers; the LM head follows it.
        inside = {id(mixer) for mixer in mixers}
        trunks = [
            module
            for module in model.modules()
            if inside < set(map(id, module.modules()))
            and any(isinstance(child, nn.Embedding | nn.QuantizedEmbedding) for child in module.modules())
        ]
        trunk = min(trunks, key=lambda module: len(module.modules()), default=model)
        if trunk is not model and id(trunk) not in inside:
            _intercept(trunk, self._keep_rows)

    def forward(
        self,
        tokens: mx.array,
        caches: Sequence[list[Any]],
        widths: Sequence[int],
        recorded: Sequence[bool],
        rows: mx.array | None,
    ) -> tuple[mx.array, mx.array | None]:
        """Logits of `rows`, or of every token; and every token's state after the final norm, if it shows.

        Recurrent layers can go back within a `recorded` run.
        """
        self._widths, self._recorded, self._rows = widths, recorded, rows
        cache = (
            caches[0] if len(caches) == 1 else [Each(layer, widths) for layer in zip(*caches, strict=True)]
        )
        try:
            logits: mx.array = self._model(tokens[None], cache=cache)[0]
            return logits if self._rows is None else logits[self._rows], self._hidden
        finally:
            self._widths, self._recorded, self._rows, self._hidden = (), (), None, None

    def _keep_rows(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        hidden = stock(*args, **kwargs)
        if isinstance(hidden, mx.array) and hidden.ndim == 3:
            self._hidden = hidden[0]
            if self._rows is not None:
                hidden, self._rows = hidden[:, self._rows], None
        return hidden

    def _project(self, stock: Stock, x: mx.array, *rest: Any) -> Any:
        share = self._share
        if share is None or rest:
            return stock(x, *rest)
        if x is share.part:
            if id(stock) not in share.projected:
                share.projected[id(stock)] = stock(share.whole)
            return share.projected[id(stock)][:, share.start : share.end]
        share.last = (stock, x, stock(x))
        return share.last[2]

    def _mix(self, joint: Stock | None, stock: Stock, *inputs: Any, **kwargs: Any) -> Any:
        alone = len(self._widths) <= 1
        if alone and not (inputs and any(self._recorded) and _recurrent(inputs, kwargs)):
            return stock(*inputs, **kwargs)
        if joint and self.joins_attention and not alone:
            return joint(*inputs, **kwargs)
        x, *args = inputs
        projected: dict[int, mx.array] = {}
        shares, results = [], []
        for number, (start, end) in enumerate(pairwise(accumulate(self._widths, initial=0))):
            own = partial(pick, number)
            own_args, own_kwargs = list(map(own, args)), {name: own(value) for name, value in kwargs.items()}
            share = _Share(x, projected, start, end)
            if self._recorded[number] and (cache := _recurrent(own_args, own_kwargs)):
                cache.record(partial(self._rerun, stock, (x, projected, start, end), own_args, own_kwargs))
            shares.append(share)
            results.append(self._run(stock, share, own_args, own_kwargs))
        if alone:
            return results[0]
        if not isinstance(results[0], tuple):
            return _join(shares, results)
        outputs, *extras = zip(*results, strict=True)
        return _join(shares, outputs), *(Each(extra, self._widths) for extra in extras)

    def _run(self, stock: Stock, share: _Share, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._share = share
        try:
            return stock(share.part, *args, **kwargs)
        finally:
            self._share = None

    def _rerun(
        self,
        stock: Stock,
        place: tuple[mx.array, dict[int, mx.array], int, int],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        cache: RecurrentCache,
        back: int,
    ) -> None:
        """The projections are at hand and the output is never evaluated: only the recurrence costs."""
        whole, projected, start, end = place

        def shorten(value: Any) -> Any:
            if isinstance(value, mx.array) and value.shape[:2] == (1, end - start):
                return value[:, :-back]
            return cache if isinstance(value, RecurrentCache) else value

        if end - back > start:
            share = _Share(whole, projected, start, end - back)
            self._run(
                stock, share, list(map(shorten, args)), {name: shorten(v) for name, v in kwargs.items()}
            )


def _join(shares: Sequence[_Share], outputs: Sequence[mx.array]) -> mx.array:
    lasts = [s.last for s, output in zip(shares, outputs, strict=True) if s.last and s.last[2] is output]
    if len(lasts) < len(shares):
        return mx.concatenate(list(outputs), axis=1)
    # Every output came straight from the output projection: drop those unevaluated, and project once.
    joined: mx.array = lasts[0][0](mx.concatenate([last[1] for last in lasts], axis=1))
    return joined


def _recurrent(args: Sequence[Any], kwargs: dict[str, Any]) -> RecurrentCache | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, RecurrentCache)), None)


def _takes_cache(module: nn.Module) -> bool:
    return callable(module) and "cache" in inspect.signature(module.__call__).parameters


def _intercept(module: nn.Module, hook: Stock) -> None:
    """Send this one instance's calls through `hook(stock, ...)`. Its class and weights stay as they are."""
    base = type(module)
    call = staticmethod(partial(hook, partial(base.__call__, module)))
    module.__class__ = type(base.__name__, (base,), {"__call__": call})
