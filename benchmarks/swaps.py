"""Two chat models under a budget that holds one: `python -m benchmarks.swaps A B --total-memory-gb N`.

Interleaved requests must each get their own model's reply, and swaps must give their memory back.
"""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import httpx
import psutil

from benchmarks import servers
from mlx_fill.server.cli.timing import report


def asking(model, tokens, **fields):
    prompt = "The three oldest cities that I have seen are"
    return {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0} | fields


def whole(http, model, tokens):
    return (
        http.post("completions", json=asking(model, tokens)).raise_for_status().json()["choices"][0]["text"]
    )


def is_right(http, expected, tokens, number):
    """One request in three is whole, one is streamed, and one leaves after its first event."""
    model = Random(number).choice(list(expected))
    if number % 3 == 0:
        return whole(http, model, tokens) == expected[model]
    with http.stream("POST", "completions", json=asking(model, tokens, stream=True)) as reply:
        chunks = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))
        if number % 3 == 1:
            return next(chunks)["model"] == model
        return "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected[model]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs=2, metavar="MODEL")
    parser.add_argument("--total-memory-gb", required=True)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--swaps", type=int, default=50)
    parser.add_argument("--tokens", type=int, default=6)
    args = parser.parse_args()
    print(report.hardware())
    command = servers.ours(*args.models, "--total-memory-gb", args.total_memory_gb)
    with servers.running(command) as url, httpx.Client(base_url=url, timeout=None, trust_env=False) as http:
        [server] = psutil.Process().children()
        expected = {model: whole(http, model, args.tokens) for model in args.models}
        if len(set(expected.values())) == 1:
            sys.exit("Both models write the same, so a mix-up would not show. Raise --tokens.")
        if [model["state"] for model in http.get("models").json()["data"]] != ["unloaded", "loaded"]:
            sys.exit("The budget holds both models. Lower --total-memory-gb.")

        with ThreadPoolExecutor(16) as pool:
            right = sum(pool.map(lambda n: is_right(http, expected, args.tokens, n), range(args.requests)))
        print(f"{right} of {args.requests} interleaved requests got their own model's reply", flush=True)

        whole(http, args.models[1], 1)
        before, threads, seconds = server.memory_info().rss, server.num_threads(), []
        for model in args.models * (args.swaps // 2):
            began = time.perf_counter()
            whole(http, model, 1)
            seconds.append(time.perf_counter() - began)
        after = server.memory_info().rss
        print(f"{len(seconds)} swaps, each with one token, in a median of {statistics.median(seconds):.2f} s")
        print(
            f"resident memory: {before / 1e6:.0f} MB, then {after / 1e6:.0f} MB ({after / before - 1:+.1%})"
        )
        print(f"threads: {threads}, then {server.num_threads()}")


if __name__ == "__main__":
    main()
