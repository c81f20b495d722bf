"""A scripted model that says what each request tells it to, and readers of the three kinds of stream."""

import json
import re
import time

import httpx
from anthropic.types import RawMessageStreamEvent
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

CHAT, RESPONSES, MESSAGES = DIALECTS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
EVENT_TYPES = {
    CHAT: TypeAdapter(ChatCompletionChunk),
    RESPONSES: TypeAdapter(ResponseStreamEvent),
    MESSAGES: TypeAdapter(RawMessageStreamEvent),
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {
    CHAT: {"type": "function", "function": {"name": "get_weather", "parameters": CITY}},
    RESPONSES: {"type": "function", "name": "get_weather", "parameters": CITY},
    MESSAGES: {"name": "get_weather", "input_schema": CITY},
}


def obey(prompt):
    orders = re.findall(r"say:([0-9a-f]*)", prompt)
    return bytes.fromhex(orders[-1]).decode() if orders else "Hello."


def order(reply):
    """Text that makes `obey` give this reply, with nothing in it for a guess to copy."""
    return f"say:{reply.encode().hex()}"


def call(name="get_weather", /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def asking(path, reply="Hello.", **fields):
    messages = [{"role": "user", "content": order(reply)}]
    return {"model": "any", "input" if path == RESPONSES else "messages": messages} | fields


def client_for(served, **options):
    return httpx.Client(base_url=served.url.removesuffix("/v1"), timeout=60, trust_env=False, **options)


def whole(http, path, body):
    response = http.post(path, content=json.dumps(body))
    assert response.status_code == 200, response.text
    return response.json()


def refusal(http, path, body, status=400):
    response = http.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == status, response.text
    return response.json()["error"]


def events_of(path, lines):
    """Each event is first checked against its official SDK's types."""
    name = None
    for line in lines:
        if line.startswith("event: "):
            name = line[7:]
        elif line.startswith("data: {"):
            event = json.loads(line[6:])
            assert event.get("type") == name
            if path in EVENT_TYPES and "error" not in event and name != "ping":
                EVENT_TYPES[path].validate_json(line[6:], strict=True)
            yield event


def streamed(http, path, body):
    response = http.post(path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    assert response.text.endswith("data: [DONE]\n\n") == (path != MESSAGES)
    return list(events_of(path, response.iter_lines()))


def rendered(http, path, body):
    return whole(http, f"{path}/render", body)["prompt"]


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
