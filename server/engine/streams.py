"""Gives a thread MLX streams of its own, and leaves nothing behind when the thread ends.

Threads may use MLX at once: each has its own streams and compiled functions, and the allocator and Metal's
kernels are behind locks. But MLX never ends a CPU stream's worker, so a new stream for each loaded model
would leak a thread at every swap. CPU streams, which a GPU's model reads its weights on, are reused instead.
"""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue

import mlx.core as mx

_spare: SimpleQueue[mx.Stream] = SimpleQueue()


def reserve_streams(threads: int) -> None:
    """Call it before any of the threads starts: MLX adds to its table of such streams without a lock."""
    for _ in range(threads - _spare.qsize()):
        _spare.put(mx.new_thread_unsafe_stream(mx.Device(mx.cpu)))


@contextmanager
def own_streams() -> Iterator[None]:
    """Round all that a thread does with MLX. Arrays that nothing refers to by the end are freed."""
    reserve_streams(1)
    stream = _spare.get()
    mx.set_default_stream(stream)
    try:
        yield
    finally:
        mx.synchronize()
        mx.synchronize(stream)
        gc.collect()
        mx.clear_cache()
        mx.clear_streams()
        _spare.put(stream)
        # MLX's CPU arrays come from malloc, and glibc would keep a model's worth for each thread's arena.
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
