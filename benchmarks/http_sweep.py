"""Times every endpoint on small and large inputs, each limit at and far over its size, and a streamed token.

From the project's root: python -m benchmarks.http_sweep [--url URL]
With --url, it times the three chat dialects on that server's model instead.
"""

import argparse
import json
import platform
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from benchmarks.http_server import server_process
from mlx_fill.server.api.http.limits import LIMITS
from tests.server.api.support import CHAT, DIALECTS, MESSAGES, RESPONSES, WEATHER, asking, whole
from tests.server.api.test_body import OF_SIZE

PROSE = "The ebb begins at noon, so we should leave well before it. "


def timed(http: httpx.Client, path: str, body: dict | bytes | None) -> tuple[int, float]:
    data = json.dumps(body).encode() if isinstance(body, dict) else body or b""
    # httpx takes over a second to send 160 MB in one piece.
    pieces = (data[start : start + 2**16] for start in range(0, len(data), 2**16))
    method, headers = "GET" if body is None else "POST", {"content-length": str(len(data))}
    began = time.perf_counter()
    status = http.request(method, path, content=pieces, headers=headers).status_code
    return status, (time.perf_counter() - began) * 1000


def history(path: str, turns: list[dict], **fields: object) -> dict:
    return {"input" if path == RESPONSES else "messages": turns, **fields}


def at_most(path: str, tokens: int) -> dict:
    return {"max_output_tokens" if path == RESPONSES else "max_tokens": tokens}


def large_inputs(path: str) -> dict[str, dict]:
    declared = json.dumps(WEATHER[path])
    tools = [json.loads(declared.replace("get_weather", f"{path[4:8]}_{i}")) for i in range(200)]
    turns = [{"role": ("user", "assistant")[i % 2], "content": f"{path} {i}: {PROSE}"} for i in range(1001)]
    arguments = {"city": path + PROSE * (2**20 // len(PROSE))}
    function = {"name": "get_weather", "arguments": json.dumps(arguments)}
    past_call = {
        CHAT: {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]},
        RESPONSES: {"type": "function_call", "call_id": "a", **function},
        MESSAGES: {
            "role": "assistant",
            "content": [{"type": "tool_use", "name": "get_weather", "input": arguments}],
        },
    }[path]
    return {
        "one message": asking(path),
        "200 tools": asking(path, tools=tools),
        "1,000 messages": history(path, turns),
        "a 1 MB argument": history(path, [turns[0], past_call, turns[2]]),
    }


def sweep_endpoints(http: httpx.Client) -> None:
    print("\n| Request | Input | First, ms | Again, ms |\n|---|---|--:|--:|")
    rows = [
        (path, "", None) for path in ("/health", "/v1/models", "/metrics", "/status", "/", "/openapi.json")
    ]
    rows += [(path, "a short reply", asking(path)) for path in DIALECTS]
    rows += [("/v1/completions", "a short reply", {"prompt": "Hello"})]
    rows += [(f"{path}/render", *row) for path in DIALECTS for row in large_inputs(path).items()]
    # The scripted model would take minutes to read a megabyte.
    rows += [
        (path, size, large_inputs(path)[size])
        for path in DIALECTS
        for size in ("200 tools", "1,000 messages")
    ]
    rows += [(f"{MESSAGES}/count_tokens", "1,000 messages", large_inputs(MESSAGES)["1,000 messages"])]
    rows += [
        ("/tokenize", "100 kB", {"prompt": PROSE * 1700}),
        ("/detokenize", "100,000 ids", {"tokens": [500] * 10**5}),
    ]
    for path, name, body in rows:
        runs = [timed(http, path, body) for _ in range(4)]
        assert {status for status, _ in runs} == {200}, (path, name)
        print(f"| `{path}` | {name} | {runs[0][1]:.0f} | {statistics.median(ms for _, ms in runs[1:]):.0f} |")
    with ThreadPoolExecutor(64) as pool:
        for streams in (1, 64):
            began = time.perf_counter()
            bodies = [asking(CHAT, f"{i} {PROSE}", stream=True) for i in range(streams)]
            assert {status for status, _ in pool.map(lambda body: timed(http, CHAT, body), bodies)} == {200}
            print(
                f"| `{CHAT}` | {streams} streaming at once | {(time.perf_counter() - began) * 1000:.0f} | |"
            )


def definitions(count: int) -> dict:
    chain = {str(n): {"properties": {"next": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(count)}
    return {"$ref": "#/$defs/0", "$defs": chain | {str(count): {}}}


def sweep_schemas(http: httpx.Client) -> None:
    """Each is nearly as large as a schema may be. The time includes the scripted model's prefill."""
    print("\n| A tool's schema | Status | ms |\n|---|--:|--:|")
    schemas = {
        "8,000 keys": {"properties": {f"k{n}": {"type": "string"} for n in range(8000)}},
        "20,000 listed values": {"properties": {"k": {"enum": [f"v{n}" for n in range(20_000)]}}},
        "4,000 chained definitions": definitions(4000),
    }
    for name, schema in schemas.items():
        tools = [{"function": {"name": "act", "parameters": schema}}]
        status, ms = timed(http, CHAT, asking(CHAT, tools=tools))
        print(f"| {name} | {status} | {ms:.0f} |")


def sweep_limits(http: httpx.Client) -> bool:
    print("\n| Limit | At it: status | ms | Ten times over: status | ms |\n|---|--:|--:|--:|--:|")
    quick = True
    for limit, of_size in OF_SIZE.items():
        at, over = (timed(http, CHAT, of_size(getattr(LIMITS, limit) * k)) for k in (1, 10))
        print(f"| `{limit}` | {at[0]} | {at[1]:.0f} | {over[0]} | {over[1]:.0f} |")
        quick &= at[0] == 200 and 400 <= over[0] < 500 and over[1] < 1000
    status, ms = timed(http, CHAT, history(CHAT, [{"role": "user", "content": PROSE * 250_000}]))
    print(f"| the context, by a 15 MB prompt | | | {status} | {ms:.0f} |")
    return quick and status == 400 and ms < 1000


def sweep_tokens(tokens: int = 4000) -> None:
    print("\n| Dialect | Server CPU for a streamed token, ms |\n|---|--:|")
    with server_process(paced=True) as (root, server), httpx.Client(base_url=root, trust_env=False) as http:
        for path in DIALECTS:
            before = sum(server.cpu_times()[:2])
            http.post(path, json=asking(path, stream=True, **at_most(path, tokens))).raise_for_status()
            print(f"| `{path}` | {(sum(server.cpu_times()[:2]) - before) / tokens * 1000:.3f} |")


def compare_dialects(http: httpx.Client, rounds: int = 5) -> None:
    turns = [{"role": "user", "content": "Explain how tides work."}]
    fields = {"stream": True, "temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}
    bodies = {path: history(path, turns, **fields, **at_most(path, 64)) for path in DIALECTS}
    prompts = {whole(http, f"{path}/render", body)["prompt"] for path, body in bodies.items()}
    assert len(prompts) == 1, "The dialects give this model different prompts."
    runs = [{path: timed(http, path, body) for path, body in bodies.items()} for _ in range(1 + rounds)][1:]
    assert {status for run in runs for status, _ in run.values()} == {200}
    medians = {path: statistics.median(run[path][1] for run in runs) for path in DIALECTS}
    for path, ms in medians.items():
        print(f"{path}: {ms:.0f} ms, {ms / min(medians.values()):.3f} of the fastest")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="the base URL of a running server")
    url = parser.parse_args().url
    print(platform.platform())
    if url:
        with httpx.Client(base_url=url.removesuffix("/v1"), timeout=600, trust_env=False) as http:
            compare_dialects(http)
        return
    with server_process() as (root, server), httpx.Client(base_url=root, timeout=30, trust_env=False) as http:
        sweep_endpoints(http)
        sweep_schemas(http)
        quick = sweep_limits(http)
        print(f"\nResident memory at the end: {server.memory_info().rss / 2**20:.0f} MiB")
    sweep_tokens()
    sys.exit(None if quick else "A request within a limit was refused, or a refusal was slow or missing.")


if __name__ == "__main__":
    main()
