import json
import os
import re
from collections import Counter

import pytest
import schemathesis
from anthropic import Anthropic
from hypothesis import HealthCheck, Phase, given, settings
from openai import OpenAI

from tests.server.api.support import CHAT, DIALECTS, asking, client_for, events_of
from tests.support.cards import shared_text
from tests.support.tiny import tiny_card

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


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_no_body_from_the_openapi_description_fails_the_server(serve, mode):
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
            response = http.post(case.path, content=json.dumps(asking(case.path) | body))
            statuses["mended", response.status_code] += 1

    seeded = settings(
        max_examples=FUZZ_CASES, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
    )
    # Unlike SmolLM2's, this vocabulary has every byte, and so can spell whatever a grammar demands.
    with client_for(serve("Hello.", tiny_card(context=512))) as http:
        description = schemathesis.openapi.from_dict(http.get("/openapi.json").json())
        for path in ROUTES:
            seeded(given(description[path]["POST"].as_strategy(generation_mode=mode))(fuzz))()
    print(dict(statuses))
    assert statuses[200 if mode == schemathesis.GenerationMode.POSITIVE else 400]
