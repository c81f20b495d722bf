"""Replays recorded runs with a stand-in head that is right at a published head's rates.

python -m benchmarks.stand_in_head MODEL RUNS [CURVE ...]
"""

import argparse
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_fill.configs.curves import DRAFT_PRICE, MAC_CURVES, cost_of
from mlx_fill.server.cli.replay import replay
from mlx_fill.server.cli.timing.runs import read_runs
from mlx_fill.server.engine.assembly import Weights
from mlx_fill.server.engine.draft.making import DraftWeights
from mlx_fill.server.engine.heads.head import Head, States
from mlx_fill.server.engine.heads.target import Target
from mlx_fill.server.engine.model.scripted import ScriptedModel
from mlx_fill.server.engine.stock.states import cut

# Rapid-MLX publishes 0.83 for the first token of Qwen3.8-27B's head, and 0.61 for the first two.
FIRST, LATER = 0.83, 0.61 / 0.83


class StandIn(Head):
    """Asks the scripted model, and spoils some answers at random. Like a real head, it errs as a copy does:
    with the token that last followed the present one.
    """

    def __init__(self, model: ScriptedModel) -> None:
        super().__init__(Target.of(model))
        self._chance = random.Random(0)
        self._rate = FIRST

    def view(self, own: list[Any], model_caches: Sequence[Any]) -> list[Any]:
        self._rate = FIRST
        return [cut(model_caches[0], model_caches[0].offset)]

    def __call__(self, tokens: mx.array, hidden: mx.array, cache: list[Any]) -> States:
        token = truth = int(self.target.trunk(tokens, cache).item())
        if self._chance.random() > self._rate:
            ids = np.array(cache[0].keys[0, 0, : cache[0].offset, 0], np.int32)
            others = ids[1:][(ids[:-1] == ids[-1]) & (ids[1:] != truth)]
            token = int(others[-1]) if others.size else int(not truth)
        self._rate = LATER
        return States(hidden, mx.array([[[token]]], mx.float32))

    def logits(self, readout: mx.array) -> tuple[mx.array, mx.array]:
        return mx.zeros(readout.shape), readout.astype(mx.int32)


def alone(curve: str) -> float:
    """What the head gives with no other guesses, at its best depth."""
    return max(
        (1 + sum(FIRST * LATER**at for at in range(depth)))
        / (cost_of(MAC_CURVES[curve], 1 + depth) + depth * DRAFT_PRICE)
        for depth in range(8)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("runs", type=Path)
    parser.add_argument("curves", nargs="*", default=list(MAC_CURVES))
    args = parser.parse_args()

    def equip(model: ScriptedModel) -> Weights:
        return Weights(model, draft=DraftWeights(StandIn(model), "stand-in"))

    print(replay(args.model, read_runs(args.runs), args.curves, equip))
    print("\nWriting with the head alone:", ", ".join(f"{name} {alone(name):.2f}x" for name in args.curves))


if __name__ == "__main__":
    main()
