"""Runs several sequences through a stock model in one pass, each with a cache of its own.

The segments are joined to shape (1, tokens). Only the *mixers*, the attention and recurrent modules, look
across tokens, so only they must tell the sequences apart. A mixer runs its stock code once for each group
of segments, unless `attention.py` can do better. Everything else, with the mixers' projections, runs once.
"""

import inspect
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_fill.server.engine.stock import attention, latent
from mlx_fill.server.engine.stock.each import Each, Group, Masks, groups_of, pick
from mlx_fill.server.engine.stock.hooks import Call, holding, intercept
from mlx_fill.server.engine.stock.projections import Share, joined, share_projections
from mlx_fill.server.engine.stock.recurrent import Blank, Recording, Stack
from mlx_fill.server.engine.stock.window import UNDO_TOKENS


@dataclass(frozen=True, slots=True)
class Shortcuts:
    """Cheaper ways to the same result, each of which only some architectures allow."""

    joins_attention: bool = False  # An attention module runs once for all sequences.
    absorbs: bool = False  # MLA takes a short segment without expanding its context.
    stacks: bool = False  # A recurrent module runs once for all short segments of one width,
    pads: bool = False  # or of any widths.


@dataclass(slots=True)
class _Pass:
    shortcuts: Shortcuts
    segments: Sequence[Group]  # A group for each segment, as attention takes them.
    stacked: Sequence[Group]  # As recurrent modules take them.
    wanted: mx.array | None  # The places of the tokens that need logits, until the trunk has picked them.
    hidden: mx.array | None = None
    states: list[mx.array] = field(default_factory=list)  # Of the recurrent layers so far.


_PASS: ContextVar[_Pass | None] = ContextVar("pass", default=None)


class Packer:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        mixers = _mixers(model)
        self.has_latents = any(map(latent.is_latent, mixers))
        for mixer in mixers:
            share_projections(mixer)
            intercept(mixer, _mix)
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
            intercept(trunk, _keep_wanted)

    def forward(
        self,
        tokens: mx.array,
        caches: Sequence[list[Any]],
        stacked: Sequence[Group],
        wanted: mx.array | None,
        shortcuts: Shortcuts,
        embeddings: mx.array | None = None,
    ) -> tuple[mx.array, mx.array | None]:
        """Logits of the `wanted` tokens, or of all; and all states after the final norm, if they show.

        Segments that are too wide to be undone must come last. `embeddings` replace those of the tokens.
        """
        segments = groups_of([[width] for group in stacked for width in group.widths])

        def each(layer: Sequence[Any]) -> Each:
            groups = stacked if isinstance(layer[0], Stack) else segments
            return Each([layer[group.first] for group in groups], groups)

        cache = caches[0] if len(caches) == 1 else [each(layer) for layer in zip(*caches, strict=True)]
        this = _Pass(shortcuts, segments, stacked, wanted)
        given = {} if embeddings is None else {"input_embeddings": embeddings[None]}
        with holding(_PASS, this):
            logits: mx.array = self._model(tokens[None], cache=cache, **given)[0]
        if this.states:  # No logit needs the new states, and unevaluated they would hold on to their inputs.
            logits = mx.depends(logits, this.states)
        return logits if this.wanted is None else logits[this.wanted], this.hidden


def _keep_wanted(stock: Call, trunk: nn.Module, *args: Any, **kwargs: Any) -> Any:
    hidden = stock(trunk, *args, **kwargs)
    if (this := _PASS.get()) and isinstance(hidden, mx.array) and hidden.ndim == 3:
        this.hidden = hidden[0]
        if this.wanted is not None:
            hidden, this.wanted = hidden[:, this.wanted], None
    return hidden


def _mix(stock: Call, mixer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if (this := _PASS.get()) and args:
        given = (*args, *kwargs.values())
        if any(isinstance(pick(0, value), Stack) for value in given):
            return _recur(this, stock, mixer, args[0], args[1:], kwargs)
        is_latent, several = latent.is_latent(mixer), len(this.segments) > 1
        if several and this.shortcuts.joins_attention and not is_latent and attention.can_join(stock):
            return attention.joint_call(stock, mixer, *args, **kwargs)
        if several and not any(type(value) is Each for value in given):
            # It could take a cache but gets none, as some feed-forward blocks do, so it mixes no tokens.
            args, kwargs = tuple(map(_unmasked, args)), {name: _unmasked(v) for name, v in kwargs.items()}
        elif several or (is_latent and this.segments[0].width > 1):
            return _attend_apart(this, stock, mixer, args[0], args[1:], kwargs)
    return stock(mixer, *args, **kwargs)


def _attend_apart(
    this: _Pass, stock: Call, mixer: nn.Module, x: mx.array, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    whole, groups, shares, results = Share(x), [], [], []
    may_absorb = this.shortcuts.absorbs and latent.is_latent(mixer)
    for number, group in enumerate(this.segments):
        own_args, own_kwargs = _picked(number, args, kwargs)
        call = stock
        if may_absorb and group.width > 1:
            cache = own_kwargs["cache"] if "cache" in own_kwargs else own_args[-1]
            if latent.absorbing_is_cheaper(mixer, group.width, cache):
                group = Group(group.first, group.start, (1,) * group.width)
                call = partial(latent.absorbed_call, stock)
        groups.append(group)
        shares.append(whole.part(group))
        results.append(shares[-1].run(call, mixer, own_args, own_kwargs))
    return _gathered(this, groups, shares, results)


def _recur(
    this: _Pass, stock: Call, mixer: nn.Module, x: mx.array, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    # Recordings outlive the pass, so they are cut off from the activations of its wide segments.
    end = max((group.end for group in this.stacked if group.width <= UNDO_TOKENS), default=0)
    whole = Share(x)
    recorded = whole if end == x.shape[1] else Share(mx.contiguous(x[:, :end]))
    blank_args, blank_kwargs = list(map(_blank, args)), {name: _blank(v) for name, v in kwargs.items()}
    shares, results = [], []
    for number, group in enumerate(this.stacked):
        own_args, own_kwargs = _picked(number, args, kwargs)
        stack = next(value for value in (*own_args, *own_kwargs.values()) if isinstance(value, Stack))
        if group.width <= UNDO_TOKENS:
            share = recorded.part(group)
            stack.begin_recording()
            result = share.run(stock, mixer, own_args, own_kwargs)
            inputs = Share(share.x, share.projected)
            stack.recordings.append(
                Recording(stock, mixer, inputs, *_picked(number, blank_args, blank_kwargs))
            )
        else:
            share = Share(group.take(x))
            result = share.run(stock, mixer, own_args, own_kwargs)
            if isinstance(result, mx.array):
                result = stack.release_activations(result)
        this.states += stack.arrays()
        shares.append(share)
        results.append(result)
    return _gathered(this, this.stacked, shares, results)


def _gathered(this: _Pass, groups: Sequence[Group], shares: Sequence[Share], results: Sequence[Any]) -> Any:
    if not isinstance(results[0], tuple):
        return joined(groups, shares, results)
    if len(this.segments) == 1:
        return results[0]
    # What a mixer returns beside its output, such as keys to share, is for the mixers of later layers.
    outputs, *extras = zip(*results, strict=True)
    return joined(groups, shares, outputs), *(Each(extra, groups) for extra in extras)


def _picked(number: int, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    return [pick(number, value) for value in args], {name: pick(number, v) for name, v in kwargs.items()}


def _unmasked(value: Any) -> Any:
    return None if isinstance(value, Masks) else value


def _blank(value: Any) -> Any:
    if isinstance(value, Masks):
        return Blank.MASK
    return Blank.CACHE if isinstance(pick(0, value), Stack) else value


def _mixers(model: nn.Module) -> list[nn.Module]:
    """The innermost modules that take a cache. MLA counts whole, even with a part that has a cache too."""
    latents = [module for module in model.modules() if _takes_cache(module) and latent.is_latent(module)]
    parts = {id(part) for module in latents for part in module.modules()}
    return latents + [
        module
        for module in model.modules()
        if id(module) not in parts and _takes_cache(module) and sum(map(_takes_cache, module.modules())) == 1
    ]


def _takes_cache(module: nn.Module) -> bool:
    return callable(module) and "cache" in inspect.signature(module.__call__).parameters
