"""The bodies and replies of embeddings and rerank, over tiny models."""

import base64
import json
from contextlib import closing
from threading import Event

import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse

from mlx_fill.server.api.embeddings.endpoint import EmbeddingsRequest, embed
from mlx_fill.server.api.http.api_error import ApiError
from mlx_fill.server.api.http.body import validate
from mlx_fill.server.api.http.wire import dumps
from mlx_fill.server.api.rerank.endpoint import RerankRequest, rerank
from mlx_fill.server.models.retrieval import load_retriever
from mlx_fill.server.values.conversation import RequestError
from tests.support.encoders import MAX_TOKENS, QUERY, TEXTS, WIDTH, recorded, write_encoder

LONG = TEXTS[-1]


def endpoint(tmp_path_factory, name, request, answer):
    with closing(load_retriever(name, write_encoder(tmp_path_factory.mktemp("models"), name))) as model:
        yield lambda **body: json.loads(
            dumps(answer(model, validate(request, dumps(body).encode()), Event()))
        )


@pytest.fixture(scope="module")
def embeddings(tmp_path_factory):
    yield from endpoint(tmp_path_factory, "bert", EmbeddingsRequest, embed)


@pytest.fixture(scope="module")
def ranking(tmp_path_factory):
    yield from endpoint(tmp_path_factory, "bert-reranker", RerankRequest, rerank)


def vectors(reply):
    return np.array([item["embedding"] for item in reply["data"]])


def scores(reply):
    return [result["relevance_score"] for result in sorted(reply["results"], key=lambda item: item["index"])]


def test_vectors_come_in_the_inputs_order_with_usage(embeddings):
    reply = embeddings(input=TEXTS[:3], model="bert", user="me", dimensions=None)
    parsed = CreateEmbeddingResponse.model_validate(reply)
    assert [item.index for item in parsed.data] == [0, 1, 2]
    assert parsed.usage.prompt_tokens == parsed.usage.total_tokens == 3 + 6 + 8
    np.testing.assert_allclose(vectors(reply), recorded("bert")["outputs"][:3], atol=2e-5)


def test_base64_holds_the_same_floats(embeddings):
    (packed,) = vectors(embeddings(input="cat", encoding_format="base64"))
    np.testing.assert_array_equal(
        [np.frombuffer(base64.b64decode(packed), "<f4")], vectors(embeddings(input="cat"))
    )


def test_fewer_dimensions_are_the_first_ones_at_unit_length(embeddings):
    first = vectors(embeddings(input="cat"))[:, :5]
    shortened = vectors(embeddings(input="cat", dimensions=5))
    np.testing.assert_allclose(shortened, first / np.linalg.norm(first), atol=1e-6)


@pytest.mark.parametrize(
    ("body", "tokens"),
    [
        ({"input": LONG, "truncate": True}, MAX_TOKENS),
        ({"input": LONG, "truncate_prompt_tokens": -1}, MAX_TOKENS),
        ({"input": LONG, "truncate_prompt_tokens": 10**6}, MAX_TOKENS),
        ({"input": LONG, "truncate_prompt_tokens": 10}, 10),
        ({"input": "cat " * (MAX_TOKENS - 2)}, MAX_TOKENS),
        ({"input": ""}, 2),
    ],
)
def test_usage_counts_the_tokens_that_were_read(embeddings, body, tokens):
    assert embeddings(**body)["usage"]["total_tokens"] == tokens


@pytest.mark.parametrize(
    ("body", "param", "message"),
    [
        ({"input": [[9, 10], [11]]}, "input", "check_embedding_ctx_length=False"),
        ({"input": [9, 10]}, "input", "token ids"),
        ({"input": ["cat", 9]}, "input[1]", "string"),
        ({"input": []}, "input", "not empty"),
        ({"input": ["cat"] * 2049}, "input", "of 2048"),
        ({"input": "a" * 1_000_001, "truncate": True}, "input[0]", "tokenize_characters"),
        ({"input": ["cat", "cat " * (MAX_TOKENS - 1)]}, "input[1]", "is 96 tokens, and this comes to 97"),
        ({"input": "cat", "dimensions": WIDTH + 1}, "dimensions", "only 32"),
        ({"input": "cat", "prompt_name": "query"}, "prompt_name", "are: none"),
    ],
)
def test_a_bad_embeddings_request_is_told_its_field(embeddings, body, param, message):
    with pytest.raises((ApiError, RequestError), match=message) as refusal:
        embeddings(**body)
    assert refusal.value.param == param


def test_the_best_documents_come_first_with_scores_from_0_to_1(ranking):
    logits = np.ravel(recorded("bert-reranker")["outputs"])
    reply = ranking(query=QUERY, documents=TEXTS, top_n=3)
    assert reply["results"] == [
        {
            "index": index,
            "relevance_score": pytest.approx(1 / (1 + np.exp(-logits[index])), abs=1e-5),
            "document": {"text": TEXTS[index]},
        }
        for index in np.argsort(-logits)[:3]
    ]
    assert reply["meta"]["warnings"] == ["1 of 7 pairs were cut to fit the model."]
    raw = ranking(query=QUERY, documents=TEXTS, raw_scores=True, return_documents=False)
    assert scores(raw) == pytest.approx(logits, abs=2e-5)
    assert raw["results"][0].keys() == {"index", "relevance_score"}


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ({"documents": [{"text": "the cat", "id": 7}]}, "the cat"),
        ({"documents": [{"dog": "ran", "cat": "sat"}], "rank_fields": ["cat", "dog"]}, "cat: sat\ndog: ran"),
        ({"documents": ["the cat sat"], "max_tokens_per_doc": 2}, "the cat"),
    ],
)
def test_a_document_is_read_as_its_options_say(ranking, body, text):
    assert scores(ranking(query=QUERY, **body)) == scores(ranking(query=QUERY, documents=[text]))


def test_a_query_over_the_limit_leaves_room_for_the_document(ranking):
    reply = ranking(query=LONG, documents=["cat", "dog", LONG])
    assert reply["usage"]["total_tokens"] == reply["meta"]["tokens"]["input_tokens"] == 3 * MAX_TOKENS
    assert len(set(scores(reply))) == 3


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"documents": ["cat", LONG], "truncate": False}, "documents[1]"),
        ({"query": LONG, "truncation": False}, "query"),
        ({"documents": ["cat", {"image": "a.png"}]}, "documents[1]"),
        ({"documents": [7]}, "documents[0]"),
        ({"documents": ["a" * 1_000_001]}, "documents[0]"),
        ({"documents": "cat"}, "documents"),
        ({"query": ""}, "query"),
        ({"instruction": "Find pets."}, "instruction"),
    ],
)
def test_a_bad_rerank_request_is_told_its_field(ranking, body, param):
    with pytest.raises((ApiError, RequestError)) as refusal:
        ranking(**{"query": QUERY, "documents": ["cat"]} | body)
    assert refusal.value.param == param
