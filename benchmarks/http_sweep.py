"""Times every endpoint on small and large inputs, each limit at and far over its size, and a streamed token.

From the project's root: python -m benchmarks.http_sweep [--url URL | --models]
With --url, it times the three chat dialects on that server's model instead.
"""

import argparse
import json
import platform
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np

from benchmarks.http_server import server_process
from mlx_fill.server.api.http.limits import LIMITS
from tests.server.api.every_kind import TIGHT
from tests.server.api.support import CHAT, DIALECTS, MESSAGES, RESPONSES, WEATHER, asking, whole
from tests.server.api.test_body import OF_SIZE
from tests.server.api.test_images import body as with_entries
from tests.server.api.test_images import image, user
from tests.server.engine.vision.cases import picture
from tests.server.engine.vision.support import as_url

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


def large_inputs(path: str, variant: int = 0) -> dict[str, dict]:
    """Variants share no tool or message, so that one does not warm the caches for another."""
    declared = json.dumps(WEATHER[path])
    tools = [json.loads(declared.replace("get_weather", f"{path[4:8]}{variant}_{i}")) for i in range(200)]
    texts = [f"{path}{variant} {i}: {PROSE}" for i in range(1001)]
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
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
        (path, size, large_inputs(path, 1)[size])
        for path in DIALECTS
        for size in ("200 tools", "1,000 messages")
    ]
    rows += [(f"{MESSAGES}/count_tokens", "1,000 messages", large_inputs(MESSAGES, 2)["1,000 messages"])]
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
    with server_process("paced") as (root, server), httpx.Client(base_url=root, trust_env=False) as http:
        for path in DIALECTS:
            before = sum(server.cpu_times()[:2])
            http.post(path, json=asking(path, stream=True, **at_most(path, tokens))).raise_for_status()
            print(f"| `{path}` | {(sum(server.cpu_times()[:2]) - before) / tokens * 1000:.3f} |")


def model_inputs() -> Iterator[tuple[str, str, dict]]:
    noise = np.random.default_rng(0)

    def shown(path: str, size: tuple[int, int], kind: str = "PNG", count: int = 1) -> dict:
        pictures = (picture(int(noise.integers(2**31)), size) for _ in range(count))
        return with_entries(path, user(*(image(path, as_url(each, kind)) for each in pictures)))

    for path in DIALECTS:
        yield path, "a 64 by 64 image", shown(path, (64, 64))
    # The tiny model's patches are half as wide as Qwen's, so this has as many as a 1080p screenshot.
    yield CHAT, "a 960 by 540 image", shown(CHAT, (960, 540))
    yield CHAT, "100 small images", shown(CHAT, (64, 64), count=100)
    yield f"{MESSAGES}/count_tokens", "a JPEG of 48 megapixels", shown(MESSAGES, (8000, 6000), "JPEG")
    yield f"{MESSAGES}/count_tokens", "a PNG of 48 megapixels", shown(MESSAGES, (8000, 6000))
    many = [f"{PROSE * (1 + n % 5)}{n}" for n in range(LIMITS.texts)]
    for name, texts in {"one text": [PROSE], "2,048 texts": many, "1 MB, cut": [PROSE * 16_000]}.items():
        yield "/v1/embeddings", name, {"input": texts, "truncate": True}
        yield "/v1/rerank", name, {"query": PROSE, "documents": texts}
    yield "/v1/embeddings", "15 texts of 1 MB, cut", {"input": [PROSE * 16_000] * 15, "truncate": True}
    yield "/v1/rerank", "a query of 1 MB, 2,048 texts", {"query": PROSE * 16_000, "documents": many}


def sweep_models() -> None:
    """The first request to a model includes its loading."""
    print(
        "\n| Request | Input | First, ms | Its CPU, ms | Again, ms | Its CPU, ms |\n|---|---|--:|--:|--:|--:|"
    )
    swaps = [(CHAT, f"a swap to {name}", asking(CHAT, model=name, max_tokens=1)) for name in "abab"]
    for rows, settings in ((model_inputs(), {}), (swaps, TIGHT)):
        with (
            server_process("every kind", **settings) as (root, server),
            httpx.Client(base_url=root, timeout=120, trust_env=False) as http,
        ):
            for path, name, request in rows:
                figures = []
                for _ in range(2):
                    before = sum(server.cpu_times()[:2])
                    status, ms = timed(http, path, request)
                    assert status == 200, (path, name)
                    figures += [ms, (sum(server.cpu_times()[:2]) - before) * 1000]
                print(f"| `{path}` | {name} |", *(f"{figure:.0f} |" for figure in figures), flush=True)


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
    parser.add_argument("--models", action="store_true", help="only images, embeddings, rerank and swaps")
    args = parser.parse_args()
    print(platform.platform())
    if args.models:
        sweep_models()
        return
    if url := args.url:
        with httpx.Client(base_url=url.removesuffix("/v1"), timeout=600, trust_env=False) as http:
            compare_dialects(http)
        return
    with server_process() as (root, server), httpx.Client(base_url=root, timeout=30, trust_env=False) as http:
        sweep_endpoints(http)
        sweep_schemas(http)
        quick = sweep_limits(http)
        print(f"\nResident memory at the end: {server.memory_info().rss / 2**20:.0f} MiB")
    sweep_tokens()
    sweep_models()
    sys.exit(None if quick else "A request within a limit was refused, or a refusal was slow or missing.")


if __name__ == "__main__":
    main()
