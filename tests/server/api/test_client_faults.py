"""Each request in ../shared/cases/client-faults.jsonl gets what its `want` describes."""

import json

import pytest

from tests.server.api.support import RESPONSES, asking, client_for, events_of, rendered, whole
from tests.support.cards import SHARED, shared_text
from tests.support.serving import scripted_server

FILE = "cases/client-faults.jsonl"
CASES = list(map(json.loads, shared_text(FILE).splitlines())) if (SHARED / FILE).exists() else []
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason=f"../shared/{FILE} is absent"))
# What the Open Responses schema requires of a response.
REQUIRED = """id object created_at completed_at status incomplete_details model previous_response_id
instructions output error tools tool_choice truncation parallel_tool_calls text top_p presence_penalty
frequency_penalty top_logprobs temperature reasoning usage max_output_tokens max_tool_calls store background
service_tier metadata safety_identifier prompt_cache_key"""


def script(prompt):
    return '{"v": "x"}' if "JSON" in prompt else "Hello."


@pytest.fixture(scope="module")
def http():
    with scripted_server(script) as served, client_for(served) as client:
        yield client


class Wants:
    """Sends a case's request, and has one check for each kind of `want`."""

    def __init__(self, http, case):
        self.http, self.path, self.body = http, case["path"], case["body"]
        self.response = http.post(self.path, json=self.body, headers=case.get("headers"))
        assert self.response.status_code == 200, self.response.text

    def prompt(self, **changes):
        return rendered(self.http, self.path.removesuffix("/render"), self.body | changes)

    def message(self):
        return self.response.json()["choices"][0]["message"]

    def served(self):
        assert "Hello." in self.response.text

    def note(self):
        assert "was left out here" in self.prompt() and "AA==" not in self.prompt()

    def reference(self):
        (item,) = whole(self.http, RESPONSES, asking(RESPONSES))["output"]
        items = [entry | {"id": item["id"]} if "id" in entry else entry for entry in self.body["input"]]
        assert whole(self.http, RESPONSES, self.body | {"input": items})["status"] == "completed"
        assert "assistant\nHello." in self.prompt(input=items)

    def json_turn(self):
        assert json.loads(self.message()["content"]) == {"v": "x"}

    def new_turn(self):
        assert self.message()["content"] == "Hello."
        assert self.prompt().endswith("assistant\n") and self.prompt(continue_final_message=True).endswith(
            "Paris."
        )

    def cors(self):
        assert self.response.headers["access-control-allow-origin"] == self.response.request.headers["origin"]

    def required_fields(self):
        response = self.response.json()
        assert response.keys() >= set(REQUIRED.split())
        assert all(isinstance(response[key], float) for key in ("temperature", "top_p"))

    def done(self):
        assert self.response.text.endswith("\n\ndata: [DONE]\n\n")

    def deferred(self):
        found = {"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "held_back"}]}
        later = self.prompt(messages=[*self.body["messages"], {"role": "user", "content": [found]}])
        assert "held_back" not in self.prompt() + later.partition("Hi")[0] and '"name": "held_back"' in later

    def name(self):
        assert self.body["messages"][0]["name"] in self.prompt()

    def description(self):
        assert self.body["response_format"]["json_schema"]["description"] in self.prompt()

    def schema(self):
        # The script says "x", so only a grammar can make this "y".
        body = json.loads(json.dumps(self.body).replace('"x"', '"y"')) | {"max_tokens": 12}
        assert (
            '"y"'
            in whole(self.http, self.path.removesuffix("/render"), body)["choices"][0]["message"]["content"]
        )

    def warmed(self):
        assert self.response.json()["content"] == []
        body = self.body | {"system": "A prompt that no other case has cached."}
        whole(self.http, self.path, body)
        assert whole(self.http, self.path, body | {"max_tokens": 4})["usage"]["input_tokens"] == 1

    def plain_text(self):
        assert "user\nt\na\nx" in self.prompt()

    def refusal_key(self):
        assert self.message()["refusal"] is None

    def start_usage(self):
        assert next(events_of(self.path, self.response.iter_lines()))["message"]["usage"]["input_tokens"] > 0

    def hosted_left_out(self):
        assert "snap" in self.prompt() and "advisor" not in self.prompt()


# By the words that a `want` begins with.
CHECKS = {
    "200, with a short text note": Wants.note,
    "200 when the id": Wants.reference,
    "200: a new assistant turn": Wants.json_turn,
    "a new assistant turn": Wants.new_turn,
    "200 with CORS": Wants.cors,
    "every required field": Wants.required_fields,
    "a last data": Wants.done,
    "held_back absent": Wants.deferred,
    "the name": Wants.name,
    "the description": Wants.description,
    "the schema": Wants.schema,
    "200 with no content": Wants.warmed,
    "200: the block": Wants.plain_text,
    "message.refusal": Wants.refusal_key,
    "input_tokens above": Wants.start_usage,
    "200 with the hosted": Wants.hosted_left_out,
}


@pytest.mark.parametrize("case", [pytest.param(case, id=case["id"]) for case in CASES] or [ABSENT])
def test_request_gets_what_it_wants(http, case):
    checks = [check for words, check in CHECKS.items() if case["want"].startswith(words)]
    (check,) = [Wants.served] if case["want"] == "200" else checks
    check(Wants(http, case))
