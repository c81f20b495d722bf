"""Mixed requests on loopback, 32 at once: every reply must be its own, and memory must stay flat.

From the project's root: python -m benchmarks.http_soak [REQUESTS] [--bare] [--models]
"""

import argparse
import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import pairwise

import httpx

from benchmarks import soak_models
from benchmarks.http_server import FAULT, server_process
from tests.server.api.every_kind import TIGHT
from tests.server.api.support import CHAT, DIALECTS, MESSAGES, WEATHER, asking, call, eventually

AT_ONCE = 32
KINDS = {"text": 45, "call": 25, "disconnect": 20, "fault": 5, "invalid": 5}
READINGS = 20
WARM_UP_SHARE = 0.4  # Long enough to fill the response store and the prefix cache.


def said_in_stream(path: str, text: str) -> str:
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    if path == CHAT:
        deltas = [event["choices"][0]["delta"] for event in events]
        calls = (call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", ()))
        return "".join([*(delta.get("content", "") for delta in deltas), *calls])
    deltas = [event["delta"] for event in events if "delta" in event]
    return "".join(d.get("text", d.get("partial_json", "")) if path == MESSAGES else d for d in deltas)


def said_in_whole(path: str, reply: dict) -> str:
    if path == CHAT:
        message = reply["choices"][0]["message"]
        return message["content"] or message["tool_calls"][0]["function"]["arguments"]
    (item,) = reply["content" if path == MESSAGES else "output"]
    if path == MESSAGES:
        return item.get("text") or json.dumps(item["input"])
    return item.get("arguments") or item["content"][0]["text"]


def attempt(http: httpx.Client, number: int) -> str:
    """The request's kind, or what went wrong with it."""
    rng = random.Random(number)
    (kind,), path, stream = (
        rng.choices(list(KINDS), list(KINDS.values())),
        rng.choice(DIALECTS),
        rng.random() < 0.5,
    )
    word = f"n{number}"
    reply = {"call": call(city=word), "fault": word + FAULT, "disconnect": f"{word} " * 50}.get(kind, word)
    body = asking(path, reply, stream=stream, tools=[WEATHER[path]] * (kind == "call"))
    if kind == "disconnect":
        with (
            suppress(httpx.ReadTimeout),
            http.stream("POST", path, json=body, timeout=httpx.Timeout(60, read=0.05)),
        ):
            pass
        return kind
    response = http.post(path, json=body | {"top_p": 2} if kind == "invalid" else body)
    if kind == "invalid":
        right = response.status_code == 400
    elif kind == "fault":
        right = response.status_code == (200 if stream else 500) and '"error"' in response.text
    else:
        said = said_in_stream(path, response.text) if stream else said_in_whole(path, response.json())
        right = json.loads(said) == {"city": word} if kind == "call" else said == word
    return kind if right else f"WRONG: {kind} {number} on {path}: {response.text[:300]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", nargs="?", type=int, default=10_000)
    parser.add_argument("--bare", action="store_true", help="keep no freed memory, so that a slow leak shows")
    parser.add_argument("--models", action="store_true", help="send images, embeddings, rerank and swaps")
    args = parser.parse_args()
    outcomes: Counter[str] = Counter()
    resident = []
    if args.models:
        kinds, process = soak_models.KINDS, server_process("every kind", args.bare, **TIGHT)
    else:
        kinds, process = KINDS, server_process("scripted", args.bare, memory_gb=0.02)
    with (
        process as (root, server),
        httpx.Client(base_url=root, timeout=120, trust_env=False) as http,
        ThreadPoolExecutor(AT_ONCE) as pool,
    ):
        ask = soak_models.Questions(http).attempt if args.models else partial(attempt, http)

        def idle() -> bool:
            status = http.get("/status").json()
            return not (status["live"] or status["load"]["running"] or status["load"]["waiting"])

        for start, end in pairwise(args.requests * reading // READINGS for reading in range(READINGS + 1)):
            outcomes.update(pool.map(ask, range(start, end)))
            eventually(idle)  # Or the logits of a pass under way would count as growth.
            resident.append(server.memory_info().rss / 2**20)
    warm = resident[int(len(resident) * WARM_UP_SHARE) - 1 :]
    growth = max(warm) / warm[0] - 1
    print(dict(outcomes), f"resident MiB: {[round(size) for size in resident]}", sep="\n")
    print(f"growth after warm-up: {growth:.1%}")
    sys.exit(growth > 0.05 or not outcomes.keys() <= kinds.keys())


if __name__ == "__main__":
    main()
