import base64
import json
import os
import random
import re
from collections import Counter

import pytest
import schemathesis
from anthropic import Anthropic
from hypothesis import HealthCheck, Phase, given, settings
from openai import OpenAI

from tests.server.api.every_kind import CHAT_MODELS, TIGHT, every_kind_server
from tests.server.api.support import CHAT, DIALECTS, asking, client_for, events_of
from tests.server.api.test_images import body as with_entries
from tests.server.api.test_images import call_and_result, image, user
from tests.server.engine.vision.cases import picture
from tests.server.engine.vision.support import as_url
from tests.support.cards import shared_text
from tests.support.tiny import tiny_card

RETRIEVAL = ("/v1/embeddings", "/v1/rerank")
ROUTES = (*DIALECTS, "/v1/completions", "/v1/messages/count_tokens", "/tokenize", "/detokenize")
FUZZ_CASES = int(os.environ.get("FUZZ_CASES", "8"))  # For each route and each of two modes.


def test_both_sdks_list_the_one_model_under_any_name(http):
    for sdk in (
        OpenAI(base_url=f"{http.base_url}/v1", api_key="a"),
        Anthropic(base_url=str(http.base_url), api_key="a"),
    ):
        assert (
            [model.id for model in sdk.models.list()]
            == [sdk.models.retrieve("some/other").id]
            == ["scripted"]
        )


def test_wrong_route_gets_an_error_in_the_dialects_shape(http):
    assert "/v1/moderations" in http.post("/v1/moderations").json()["error"]["message"]
    assert http.post("/v1/messages/batches").json()["error"]["type"] == "not_found_error"
    assert http.get(CHAT).headers["allow"] == "POST"


@pytest.mark.parametrize("name", ["requests", "client-requests"])
def test_shared_requests_get_their_answers(http, name):
    wrong = []
    for case in map(json.loads, shared_text(f"cases/{name}.jsonl").splitlines()):
        path, body = case.get("path", CHAT), case["body"]
        # The script knows no valid answer to these, so under a grammar the model needs an end.
        limit = {"max_output_tokens": 16, "max_tokens": 16}
        response = http.post(path, content=json.dumps(limit | body), headers=case.get("headers"))
        expected = case.get("status", 400 if "thread" in body else 200)
        if response.status_code != expected:
            wrong.append((case.get("id") or case["client"], response.text))
        elif "param" in case:
            assert response.json()["error"]["param"].startswith(case["param"])
        elif body.get("stream"):
            assert not any("error" in event for event in events_of(path, response.iter_lines()))
    assert not wrong


def fuzz_routes(http, paths, mode, sound_body):
    """`sound_body(path)` has what a request needs, and stands in for fields that are refused."""
    statuses = Counter()

    def fuzz(case):
        response = case.call(base_url=str(http.base_url), timeout=30)
        statuses[response.status_code] += 1
        body = dict(case.body) if isinstance(case.body, dict) else {}
        while True:
            assert response.status_code < 500, body
            assert not re.search('"(server|api)_error"', response.text), body
            # Most bodies are refused for one field. Without it the rest go deeper, into the engine.
            blamed = re.search(r'"param":"(\w+)|"message":"(\w+)[.:\[]', response.text)
            if response.status_code != 400 or not blamed or body.pop(blamed[1] or blamed[2], None) is None:
                return
            response = http.post(case.path, content=json.dumps(sound_body(case.path) | body))
            statuses["mended", response.status_code] += 1

    seeded = settings(
        max_examples=FUZZ_CASES, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
    )
    description = schemathesis.openapi.from_dict(http.get("/openapi.json").json())
    for path in paths:
        seeded(given(description[path]["POST"].as_strategy(generation_mode=mode))(fuzz))()
    print(dict(statuses))
    assert statuses[200 if mode == schemathesis.GenerationMode.POSITIVE else 400]


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_no_body_from_the_openapi_description_fails_the_server(serve, mode):
    # Unlike SmolLM2's, this vocabulary has every byte, and so can spell whatever a grammar demands.
    with client_for(serve("Hello.", tiny_card(context=512))) as http:
        fuzz_routes(http, ROUTES, mode, asking)


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    with (
        every_kind_server(root, **TIGHT, max_tokens=4) as served,
        client_for(served) as http,
    ):
        yield http


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_no_body_from_the_openapi_description_fails_an_embedder_or_a_reranker(every_kind, mode):
    sound = {"input": ["a cat", "a dog"], "query": "cat", "documents": ["a mat", "the cat"]}
    fuzz_routes(every_kind, RETRIEVAL, mode, lambda _: sound)


def fuzzed_image(rng):
    """A file of some format, colour mode and shape. Half of them have bytes changed, or cut off."""
    kind, modes = rng.choice(
        [("PNG", "1 L LA P RGB RGBA I;16"), ("JPEG", "L RGB CMYK"), ("GIF", "L P"), ("WEBP", "RGB RGBA")]
    )
    size = rng.choices((1, 2, 7, 33, 150), k=2)
    url = as_url(picture(0, size).convert("L").convert(rng.choice(modes.split())), kind)
    head, _, text = url.partition(",")
    data = bytearray(base64.b64decode(text))
    for _ in range(rng.choice((0, 0, 1, 5))):
        data[rng.randrange(len(data))] = rng.randrange(256)
    length = rng.randrange(len(data)) if rng.random() < 0.1 else None
    return f"{head},{base64.b64encode(data[:length]).decode()}"


def test_no_fuzzed_image_fails_the_server_while_models_are_swapped(every_kind):
    rng, statuses = random.Random(0), Counter()
    for _ in range(3 * FUZZ_CASES):
        path, model = rng.choice(DIALECTS), rng.choices(CHAT_MODELS, (8, 1, 1))[0]
        part, is_history = image(path, fuzzed_image(rng)), rng.random() < 0.3
        entries = rng.choice([[user(part)], [user("Look."), *call_and_result(path, part)]])
        entries += [{"role": "assistant", "content": "So."}, user("And?")] * is_history
        response = every_kind.post(path, json=with_entries(path, *entries) | {"model": model})
        statuses[response.status_code] += 1
        if response.status_code != 200:
            assert response.status_code == 400, response.text
            assert "cannot be read" in response.text
            assert model == "seer" and not is_history
    print(dict(statuses))
    assert statuses[200] and statuses[400]
    listed = every_kind.get("/v1/models").json()["data"]
    assert [model["state"] for model in listed if model["kind"] == "chat"].count("loaded") == 1
