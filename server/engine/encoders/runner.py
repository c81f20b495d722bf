"""The thread that owns an encoder's MLX work.

A caller hands over one pass at a time and waits for it. So callers take turns, and a small request waits for
one pass of a large one, not for all of it.
"""

import gc
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_fill.server.engine.encoders.batches import PaddedTexts, TokenizedText, group_by_length, pad
from mlx_fill.server.engine.encoders.readouts import Readout
from mlx_fill.server.values.retrieval import Floats

_MOST_IDLE_BUFFER_BYTES = 2**29


class EncoderRunner:
    def __init__(self, folder: Path, readout: Readout) -> None:
        """Returns once the model has run a pass. Raises whatever loading or that pass raised."""
        self._thread = ThreadPoolExecutor(1, "encoder")
        self._lock = threading.Lock()  # So that nothing is queued behind the release.
        self._open = True
        try:
            self.weight_bytes = self._thread.submit(self._load, folder, readout).result()
            self.width: int = self._pass(pad([TokenizedText(np.zeros(2, np.int32))])).shape[1]
        except BaseException:
            self.close()
            raise

    def run(self, texts: Sequence[TokenizedText], cancelled: threading.Event) -> Floats:
        """A row of `width` values for each text. Raises `CancelledError` once cancelled or closed."""
        values = np.empty((len(texts), self.width), np.float32)
        for indices in group_by_length([len(text.ids) for text in texts]):
            if cancelled.is_set():
                raise CancelledError
            values[indices] = self._pass(pad([texts[index] for index in indices]))
        if not np.isfinite(values).all():
            raise FloatingPointError("The model's output is not finite.")
        return values

    def close(self) -> None:
        """Returns once the model's memory is given back."""
        with self._lock:
            if self._open:
                self._open = False
                self._thread.submit(self._release)
        self._thread.shutdown()

    def _pass(self, texts: PaddedTexts) -> Floats:
        with self._lock:
            if not self._open:
                raise CancelledError
            result = self._thread.submit(self._compute, texts)
        return result.result()

    def _load(self, folder: Path, readout: Readout) -> int:
        from mlx_fill.server.engine.encoders.network import Network  # It needs the optional mlx-vlm.

        self._network = Network(folder, readout)
        return self._network.weight_bytes

    def _compute(self, texts: PaddedTexts) -> Floats:
        values = self._network.run(texts)
        # Passes differ in shape, so MLX reuses few of the buffers that it keeps.
        if mx.get_cache_memory() > _MOST_IDLE_BUFFER_BYTES:
            mx.clear_cache()
        return values

    def _release(self) -> None:
        vars(self).pop("_network", None)
        mx.synchronize()
        gc.collect()
        mx.clear_cache()
        mx.clear_streams()
