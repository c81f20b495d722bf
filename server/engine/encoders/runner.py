"""The thread that owns an encoder's MLX work.

A caller hands over one pass at a time and waits for it. So callers take turns, and a small request waits for
one pass of a large one, not for all of it.
"""

import queue
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_fill.server.engine.encoders.batches import PaddedTexts, TokenizedText, group_by_length, pad
from mlx_fill.server.engine.encoders.readouts import Readout
from mlx_fill.server.engine.streams import own_streams
from mlx_fill.server.values.retrieval import Floats

_MOST_IDLE_BUFFER_BYTES = 2**29

_Pass = tuple[PaddedTexts, Future[Floats]]


class EncoderRunner:
    def __init__(self, folder: Path, readout: Readout) -> None:
        """Returns once the model has run a pass. Raises whatever loading or that pass raised."""
        self._inbox: queue.SimpleQueue[_Pass | None] = queue.SimpleQueue()  # None ends the thread.
        self._lock = threading.Lock()  # So that no pass is queued behind that None.
        self._open = True
        loaded: Future[int] = Future()
        # A daemon, because MLX aborts the process if a thread that has used it ends while Python exits.
        self._thread = threading.Thread(
            target=self._serve, args=(folder, readout, loaded), name="encoder", daemon=True
        )
        self._thread.start()
        try:
            self.weight_bytes = loaded.result()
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
            self._open = False
            self._inbox.put(None)
        self._thread.join()

    def _pass(self, texts: PaddedTexts) -> Floats:
        result: Future[Floats] = Future()
        with self._lock:
            if not self._open:
                raise CancelledError
            self._inbox.put((texts, result))
        return result.result()

    @own_streams()
    def _serve(self, folder: Path, readout: Readout, loaded: Future[int]) -> None:
        """Only this frame holds the weights."""
        try:
            from mlx_fill.server.engine.encoders.network import Network  # It needs the optional mlx-vlm.

            network = Network(folder, readout)
        except Exception as error:
            loaded.set_exception(error)
            return
        loaded.set_result(network.weight_bytes)
        while item := self._inbox.get():
            texts, result = item
            try:
                result.set_result(network.run(texts))
            except Exception as error:
                result.set_exception(error)
            # Passes differ in shape, so MLX reuses few of the buffers that it keeps.
            if mx.get_cache_memory() > _MOST_IDLE_BUFFER_BYTES:
                mx.clear_cache()
