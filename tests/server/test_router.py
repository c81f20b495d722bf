"""The recipe in docs/scaling.md: two replicas behind sglang-router."""

import json
import re
import shlex
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import openai

from tests.support.cards import TESTS
from tests.support.serving import scripted_server

CALL = '<tool_call>\n{"name": "look", "arguments": {"term": "tide"}}\n</tool_call>'
TOOLS = [
    {
        "type": "function",
        "function": {"name": "look", "parameters": {"properties": {"term": {"type": "string"}}}},
    }
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def start_router(stack, replicas):
    recipe = re.search(
        r"python -m sglang_router.*?(?<!\\)\n", (TESTS.parent / "docs/scaling.md").read_text(), re.S
    )[0]
    recipe = re.sub(
        r"--worker-urls( http\S+)+", "--worker-urls " + " ".join(r.url[:-3] for r in replicas), recipe
    )
    port = free_port()
    command = [
        sys.executable,
        *shlex.split(recipe.replace("\\\n", ""))[1:],
        "--port",
        port,
        "--prometheus-port",
        free_port(),
    ]
    router = stack.enter_context(subprocess.Popen(list(map(str, command))))
    stack.callback(router.kill)
    for _ in range(300):
        with suppress(httpx.TransportError):
            if (
                sum(w["is_healthy"] for w in httpx.get(f"http://127.0.0.1:{port}/workers").json()["workers"])
                == 2
            ):
                return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        time.sleep(0.1)
    raise TimeoutError("the router did not register both replicas")


def turn(client, messages):
    options = {"tools": TOOLS, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(model="any", messages=messages, **options) as stream:
        final = stream.get_final_completion()
    [call] = final.choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"term": "tide"}
    function = {"name": call.function.name, "arguments": call.function.arguments}
    messages.append(
        {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]}
    )
    messages.append({"role": "tool", "tool_call_id": call.id, "content": "High at noon."})
    return final.usage


def test_conversations_keep_their_replica_and_survive_the_loss_of_one():
    with ExitStack() as stack:
        first = stack.enter_context(ExitStack())
        replicas = [first.enter_context(scripted_server(CALL)), stack.enter_context(scripted_server(CALL))]
        client = start_router(stack, replicas)
        conversations = [
            [{"role": "user", "content": f"{letter * 3} task. " * 20}] for letter in "abcdefghijkl"
        ]
        with ThreadPoolExecutor(4) as pool:  # The router gives a new conversation to the least busy replica.
            usages = list(pool.map(lambda messages: turn(client, messages), conversations))
        for _ in range(3):
            before, usages = usages, [turn(client, messages) for messages in conversations]
            gains = [
                new.prompt_tokens_details.cached_tokens - old.prompt_tokens
                for old, new in zip(before, usages, strict=True)
            ]
            assert min(gains) >= 0, gains
        assert all(replica.backend.load().cached_bytes for replica in replicas)
        first.close()
        assert all(turn(client, messages).completion_tokens for messages in conversations)
