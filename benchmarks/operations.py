"""Counts the operations of a batched decode step against mlx-lm's: `python -m benchmarks.operations`.

The model has Qwen3.5's 32 layers at a small width, since a count does not depend on the width. Both graphs
are built and never run. What Metal runs as one kernel and a CPU as many (the gated delta rule, attention,
RMS norm and RoPE) is replaced by one node. *Kernels* leaves out the nodes that only view an array anew.
"""

import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gated_delta
from mlx_lm.models.cache import make_prompt_cache

from mlx_fill.server.engine.model.model import Model, Segment
from mlx_fill.server.engine.stock.states import arrays
from tests.support.tiny import tiny

LAYERS = {"num_hidden_layers": 32, "full_attention_interval": 4}
_VIEWS = {
    "Broadcast",
    "ExpandDims",
    "Flatten",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unflatten",
}
_PROMPT = [5, 6, 7]


@contextmanager
def _as_on_metal() -> Iterator[None]:
    def one_node(x: mx.array, *args: Any, **kwargs: Any) -> Any:
        return mx.depends(x, [value for value in (*args, *kwargs.values()) if isinstance(value, mx.array)])

    def delta_rule(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, mask: Any) -> Any:
        return mx.depends([v, state], [x for x in (q, k, g, beta, mask) if x is not None])

    with ExitStack() as patches:
        for name in ("scaled_dot_product_attention", "rms_norm", "rope"):
            patches.enter_context(patch.object(mx.fast, name, one_node))
        for name in ("gated_delta_ops", "gated_delta_kernel"):
            patches.enter_context(patch.object(gated_delta, name, delta_rule))
        patches.enter_context(patch.object(mx, "default_device", lambda: mx.Device(mx.gpu)))
        yield


def _nodes(*outputs: Any) -> Counter[str]:
    graph = io.StringIO()
    mx.export_to_dot(graph, *outputs)
    return Counter(re.findall(r'label ="(\w+)', graph.getvalue()))


def kernels(nodes: Counter[str]) -> int:
    return sum(count for name, count in nodes.items() if name not in _VIEWS)


def theirs(module: nn.Module, streams: int) -> Counter[str]:
    """With the batched caches of mlx-lm's `BatchGenerator`."""
    own = make_prompt_cache(module)
    module(mx.array([_PROMPT]), cache=own)
    cache = [layer.merge([layer] * streams) for layer in own]
    tokens = mx.array([[8]] * streams)
    mx.eval(module(tokens, cache=cache), [layer.state for layer in cache])
    with _as_on_metal():
        return _nodes(module(tokens, cache=cache), *(array for layer in cache for array in arrays(layer)))


def ours(model: Model, widths: Sequence[int], wrong: bool = False) -> Counter[str]:
    """A step after one like it. With `wrong`, that one's guesses were all undone."""
    first = model.new_cache()
    model.forward([Segment(first, mx.array(_PROMPT), 0)])
    caches = [first.fork(first.length) for _ in widths]

    def step() -> list[mx.array]:
        segments = [Segment(c, mx.array([8] * width), width) for c, width in zip(caches, widths, strict=True)]
        return [output.logits for output in model.forward(segments)]

    mx.eval(step(), [cache.arrays() for cache in caches])
    with _as_on_metal():
        for cache, width in zip(caches, widths, strict=True):
            cache.rewind(cache.length - (width - 1 if wrong else 0))
        return _nodes(*step(), *(array for cache in caches for array in cache.arrays()))


def main() -> None:
    module = tiny("qwen3_5", **LAYERS)
    model = Model(module)
    print("| Streams | Step | Kernels | mlx-lm's | Ratio | All nodes | mlx-lm's | Ratio |")
    print("|--:|---|--:|--:|--:|--:|--:|--:|")
    for streams in (1, 4, 8, 16):
        peer = theirs(module, streams)
        guessing = [(3, 1, 2, 1)[number % 4] for number in range(streams)]
        for name, nodes in (
            ("one token each", ours(model, [1] * streams)),
            ("half of them guess", ours(model, guessing)),
            ("after wrong guesses", ours(model, guessing, wrong=True)),
        ):
            pairs = (kernels(nodes), kernels(peer)), (nodes.total(), peer.total())
            print(f"| {streams} | {name} |", *(f"{a:,} | {b:,} | {a / b:.2f} |" for a, b in pairs))


if __name__ == "__main__":
    main()
