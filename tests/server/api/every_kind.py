"""One server with a tiny model of every kind, for the fuzzing, the soak and the sweep."""

from contextlib import contextmanager

from tests.server.engine.vision.support import save_case
from tests.support.encoders import write_encoder
from tests.support.serving import models_server
from tests.support.tiny import save_tiny

CHAT_MODELS = ("seer", "a", "b")  # The first sees, and is the default.
TIGHT = {"memory_gb": 0.01, "total_memory_gb": 0.02}  # Room for one chat model at a time.


@contextmanager
def every_kind_server(root, **settings):
    """The models are saved under `root`."""
    (root / "seer").mkdir()
    folders = {
        "seer": save_case(root / "seer", "qwen3_5"),
        "a": save_tiny(root / "a", seed=0),
        "b": save_tiny(root / "b", seed=1),
        "embedder": write_encoder(root, "bert"),
        "ranker": write_encoder(root, "bert-reranker"),
    }
    tables = {name: {"model": str(folder)} for name, folder in folders.items()}
    with models_server(models=tables, **settings) as served:
        yield served
