"""Vectors and scores against those recorded from sentence-transformers."""

from contextlib import closing
from threading import Event

import numpy as np
import pytest

from mlx_fill.server.models.hub import locate
from mlx_fill.server.models.retrieval import load_retriever
from mlx_fill.server.values.retrieval import EmbeddingTask, RerankTask
from tests.support import encoders


def outputs(model, texts, query):
    if "reranker" in model.name or model.name == encoders.REAL_RERANKER:
        return model.rerank(RerankTask(query, texts), Event()).values
    return model.embed(EmbeddingTask(texts, truncate=True), Event()).values


@pytest.mark.parametrize("name", encoders.ARCHITECTURES)
def test_each_family_matches_alone_and_in_a_batch(tmp_path, name):
    expected = encoders.recorded(name)["outputs"]
    texts = encoders.TEXTS[: len(expected)]
    with closing(load_retriever(name, encoders.write_encoder(tmp_path, name))) as model:
        together = outputs(model, texts, encoders.QUERY)
        alone = np.concatenate([outputs(model, [text], encoders.QUERY) for text in texts])
    np.testing.assert_allclose(together, expected, atol=2e-5, rtol=0)
    np.testing.assert_allclose(together, alone, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", [*encoders.REAL_EMBEDDERS, encoders.REAL_RERANKER])
def test_real_models_match(name):
    with closing(load_retriever(name, locate(name, weights=True, code=False))) as model:
        values = outputs(model, encoders.REAL_TEXTS, encoders.REAL_QUERY)
    np.testing.assert_allclose(values, encoders.recorded(name)["outputs"], atol=1e-4, rtol=0)
