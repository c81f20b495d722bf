"""A model sharded over ranks. Rank 0 decides; the others repeat its passes and cache operations.

Tensors go through `mx.distributed`. The plan goes over a plain connection, on which an idle rank can
sleep and a dead one shows, where a collective would spin for ever.
"""

import itertools
import json
import logging
import os
import queue
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, Self, cast

import mlx.core as mx
import mlx.nn as nn

from mlx_fill.server.engine.cache.cache import Cache
from mlx_fill.server.engine.model.model import Model, Output, Segment
from mlx_fill.server.engine.stock.states import Layer, Nesting, new_layers
from mlx_fill.server.values.generation import Mark

logger = logging.getLogger(__name__)

_BEAT_S = 1.0
_SILENCE_S = 6.0  # After which a rank counts as dead.
_KEY_BYTES = 32
_GOODBYE = b"goodbye"


class ShardedModel(Model):
    """Every rank must run the same collectives in the same order, so a pass is evaluated whole, at once."""

    def __init__(self, module: nn.Module, kv_bits: int | None) -> None:
        # A pipeline stage reaches into its last cache, which a packed pass does not hand it.
        pipelined = any(getattr(part, "pipeline_size", 1) > 1 for part in module.modules())
        super().__init__(module, kv_bits, may_pack=not pipelined)

    def _pass(self, segments: Sequence[Segment]) -> list[Output]:
        outputs = super()._pass([replace(segment, logits=max(segment.logits, 1)) for segment in segments])
        mx.eval([output.logits for output in outputs], [segment.cache.arrays() for segment in segments])
        return [
            replace(output, logits=output.logits[: segment.logits])
            for output, segment in zip(outputs, segments, strict=True)
        ]


class Leader:
    def __init__(self, address: str) -> None:
        key = secrets.token_bytes(_KEY_BYTES)
        with Listener((address, 0), backlog=64, authkey=key) as listener:
            _from_rank_0([int(listener.address[1]), *key])
            self._links = [listener.accept() for _ in range(mx.distributed.init().size() - 1)]
        self._plan: deque[list[Any]] = deque()  # Finalisers add to it, on any thread.
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._on_death: Callable[[str], None] = _exit
        for link in self._links:
            threading.Thread(target=self._beat, args=(link,), daemon=True).start()

    def model(self, module: nn.Module, kv_bits: int | None) -> Model:
        return _LeadingModel(module, kv_bits, self)

    def watch(self, on_death: Callable[[str], None]) -> None:
        self._on_death = on_death

    def note(self, *operation: Any) -> None:
        self._plan.append(list(operation))

    def number(self, cache: Cache) -> int:
        number = next(self._numbers)
        weakref.finalize(cache, self.note, "free", number)
        return number

    def send(self, *operation: Any) -> None:
        """Send everything noted so far, and this."""
        self.note(*operation)
        message = json.dumps([self._plan.popleft() for _ in range(len(self._plan))]).encode()
        with self._lock:
            for link in self._links:
                link.send_bytes(message)

    def say_goodbye(self) -> None:
        """Tell the other ranks that this one is about to end on purpose, so that they report no fault."""
        with self._lock, suppress(OSError):
            for link in self._links:
                link.send_bytes(_GOODBYE)

    def _beat(self, link: Connection) -> None:
        with suppress(OSError, EOFError):
            while link.poll(_SILENCE_S):
                link.recv_bytes()
                with self._lock:
                    link.send_bytes(b"[]")
        logger.error("Lost another rank.")
        self._on_death("Another machine that holds part of the model has stopped.")


class _LeadingCache(Cache):
    def __init__(self, layers: list[Layer], nesting: Nesting, leader: Leader) -> None:
        super().__init__(layers, nesting)
        self._leader = leader
        self.number = leader.number(self)
        leader.note("new", self.number)

    def rewind(self, position: int) -> None:
        self._leader.note("rewind", self.number, position)
        super().rewind(position)

    def forget_pass(self) -> None:
        self._leader.note("forget_pass", self.number)
        super().forget_pass()

    def checkpoint(self, position: int, mark: Mark) -> None:
        self._leader.note("checkpoint", self.number, position, mark.value)
        super().checkpoint(position, mark)

    def evaluate_checkpoints(self) -> None:
        self._leader.note("evaluate_checkpoints", self.number)
        super().evaluate_checkpoints()

    def drop_checkpoint(self, position: int) -> None:
        self._leader.note("drop_checkpoint", self.number, position)
        super().drop_checkpoint(position)

    def fork(self, position: int) -> Self:
        twin = super().fork(position)
        twin.number = self._leader.number(twin)
        self._leader.note("fork", self.number, position, twin.number)
        return twin


class _LeadingModel(ShardedModel):
    _leader: Leader | None = None  # Every rank runs the start-up checks by itself.

    def __init__(self, module: nn.Module, kv_bits: int | None, leader: Leader) -> None:
        super().__init__(module, kv_bits)
        self._leader = leader

    def new_cache(self) -> Cache:
        if self._leader is None:
            return super().new_cache()
        return _LeadingCache(*new_layers(self._module, self._kv_bits), self._leader)

    def forward(self, segments: Sequence[Segment]) -> list[Output]:
        if self._leader:
            plan = [
                [cast(_LeadingCache, part.cache).number, part.tokens.tolist(), part.logits, part.room_tokens]
                for part in segments
            ]
            self._leader.send("forward", plan)
        return super().forward(segments)


class Follower:
    def __init__(self, address: str) -> None:
        port, *key = _from_rank_0([0] * (1 + _KEY_BYTES))
        self._link = Client((address, port), authkey=bytes(key))
        self._plans: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()

    def follow(self, model: ShardedModel) -> None:
        """Runs until the process ends, which it does when rank 0 is gone."""
        caches: dict[int, Cache] = {}
        while True:
            for operation in self._plans.get():
                match operation:
                    case ["forward", parts]:
                        model.forward(
                            [Segment(caches[number], mx.array(ids), *rest) for number, ids, *rest in parts]
                        )
                    case ["new", number]:
                        caches[number] = model.new_cache()
                    case ["fork", number, position, twin]:
                        caches[twin] = caches[number].fork(position)
                    case ["checkpoint", number, position, mark]:
                        caches[number].checkpoint(position, Mark(mark))
                    case ["free", number]:
                        del caches[number]
                    case [method, number, *arguments]:
                        getattr(caches[number], method)(*arguments)

    def _listen(self) -> None:
        is_expected = False
        with suppress(OSError, EOFError):
            while self._link.poll(_SILENCE_S):
                if (message := self._link.recv_bytes()) == _GOODBYE:
                    is_expected = True  # To end before rank 0 does would look like a fault to it.
                else:
                    self._plans.put(json.loads(message))
        if is_expected:
            os._exit(0)
        _exit("Rank 0 has stopped.")

    def _beat(self) -> None:
        with suppress(OSError):
            while True:
                time.sleep(_BEAT_S)
                self._link.send_bytes(b"")


def _from_rank_0(values: list[int]) -> list[int]:
    """The other ranks give zeros."""
    return cast(list[int], mx.distributed.all_sum(mx.array(values), stream=mx.cpu).tolist())


def _exit(message: str) -> None:
    # The main thread may be waiting in a collective, where no exception reaches it.
    os.write(2, f"mlx-fill: {message}\n".encode())
    os._exit(1)
