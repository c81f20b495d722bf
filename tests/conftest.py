import os
from contextlib import ExitStack

import pytest
from hypothesis import settings

from mlx_fill.server.engine.model.blas import load_openblas

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
load_openblas()  # Before anything imports MLX.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def serve():
    """`serve(script, ...)` starts a scripted server for this test; see `tests.support.serving`."""
    from tests.support.serving import scripted_server

    with ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(scripted_server(*args, **kwargs))
