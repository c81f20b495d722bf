import gc
import os
from contextlib import ExitStack

import pytest
from cachetools import LRUCache, cached
from hypothesis import settings

from mlx_fill.server.engine.model.blas import load_openblas

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
load_openblas()  # Before anything imports MLX.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _short_collections():
    """Each engine collects garbage as it starts and ends, and would walk all that earlier tests have kept."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _shared_vocabularies():
    """Reading a vocabulary takes longer than most tests, and neighbouring tests use the same one."""
    from mlx_fill.server.models.card import ModelCard
    from mlx_fill.server.reply import terms

    read, lexicon = ModelCard.vocabulary, terms.Lexicon

    @cached(LRUCache(6), lambda card, width: (id(card), width))
    def with_vocabulary(card, width):
        return card, read(card, width)  # Holding the card keeps its id from being used again.

    by_spellings = cached(LRUCache(6), lambda vocabulary, spellings: (vocabulary, *spellings.items()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelCard, "vocabulary", lambda card, width=0: with_vocabulary(card, width)[1])
        patch.setattr(terms, "Lexicon", by_spellings(lexicon))
        yield


@pytest.fixture
def serve():
    """`serve(script, ...)` starts a scripted server for this test; see `tests.support.serving`."""
    from tests.support.serving import scripted_server

    with ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(scripted_server(*args, **kwargs))
