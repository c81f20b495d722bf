import gc
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing

import mlx.core as mx
import numpy as np
import pytest

from mlx_fill.server.engine.encoders.batches import TokenizedText
from mlx_fill.server.engine.encoders.network import Network
from mlx_fill.server.engine.encoders.readouts import Pooled
from mlx_fill.server.engine.encoders.runner import EncoderRunner
from tests.support.encoders import WIDTH, write_encoder

TEXT = TokenizedText(np.full(64, 7, np.int32))
MEAN = Pooled({"pooling_mode": "mean"})


@pytest.mark.parametrize("end", ["cancel", "close"])
def test_a_small_request_overtakes_a_large_one_which_then_stops(tmp_path, monkeypatch, end):
    with (
        closing(EncoderRunner(write_encoder(tmp_path, "bert"), MEAN)) as runner,
        ThreadPoolExecutor() as pool,
    ):
        run, passes, cancelled = Network.run, [], threading.Event()
        monkeypatch.setattr(Network, "run", lambda self, texts: passes.append(1) or run(self, texts))
        large = pool.submit(runner.run, [TEXT] * 32_000, cancelled)  # A thousand passes.
        while not passes:
            time.sleep(0.001)
        assert runner.run([TEXT], threading.Event()).shape == (1, WIDTH)
        cancelled.set() if end == "cancel" else runner.close()
        with pytest.raises(CancelledError):
            large.result()
    assert len(passes) < 500


def test_closing_gives_back_the_memory_and_the_thread(tmp_path):
    folder = write_encoder(tmp_path, "bert")
    EncoderRunner(folder, MEAN).close()  # Whatever the libraries keep from their import.
    gc.collect()
    before, threads = mx.get_active_memory(), set(threading.enumerate())
    runner = EncoderRunner(folder, MEAN)
    runner.run([TEXT] * 3, threading.Event())
    assert mx.get_active_memory() - before >= runner.weight_bytes > 50_000
    runner.close()
    assert mx.get_active_memory() - before < runner.weight_bytes / 100
    assert set(threading.enumerate()) <= threads
