"""Accuracy and time of servers on cases from the Berkeley Function Calling Leaderboard.

From the project's root: python -m benchmarks.bfcl NAME=BASE_URL [NAME=BASE_URL ...] [--cases 100]

The cases and their possible answers are the work of the leaderboard's authors at UC Berkeley
(https://github.com/ShishirPatil/gorilla, Apache 2.0). `uv` fetches them in the `bfcl-eval` wheel.
The scoring is this file's own, so its figures compare servers and are not the leaderboard's.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx

PACKAGE = "bfcl-eval==2026.3.23"
CATEGORIES = ("simple_python", "multiple")
MAX_TOKENS = 120
TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
LEFT_OUT = ""  # Among an argument's possible values, this says that it may be absent.

Json = dict[str, Any]


def load_cases(count: int) -> list[Json]:
    with tempfile.TemporaryDirectory() as folder:
        install = ["uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
        subprocess.run([*install, "--target", folder, PACKAGE], check=True)

        def read(place: str) -> list[Json]:
            paths = [Path(folder, "bfcl_eval/data", place, f"BFCL_v4_{name}.json") for name in CATEGORIES]
            return [
                json.loads(line) for path in paths for line in path.read_text(encoding="utf-8").splitlines()
            ]

        answers = {answer["id"]: answer for answer in read("possible_answer")}
        return [case | answers[case["id"]] for case in random.Random(0).sample(read("."), count)]


def as_json_schema(node: Any) -> Any:
    """The data has Python's names for types."""
    if not isinstance(node, dict):
        return node
    return {
        key: TYPES.get(value, value) if key == "type" and isinstance(value, str) else as_json_schema(value)
        for key, value in node.items()
    }


def wire_name(name: str) -> str:
    return name.replace(".", "_")  # OpenAI's API allows no dot.


def matches(given: Any, wanted: Any) -> bool:
    """In a wanted object, each key has a list of possible values."""
    if isinstance(wanted, dict):
        return (
            isinstance(given, dict)
            and given.keys() <= wanted.keys()
            and all(
                any(matches(given[key], value) for value in possible)
                if key in given
                else LEFT_OUT in possible
                for key, possible in wanted.items()
            )
        )
    if isinstance(wanted, list):
        return isinstance(given, list) and len(given) == len(wanted) and all(map(matches, given, wanted))
    if isinstance(wanted, str) and isinstance(given, str):
        # As on the leaderboard, case, spaces and some punctuation do not count.
        return len({re.sub(r"[-_*^,./ ]", "", text).lower() for text in (given, wanted)}) == 1
    return given == wanted and isinstance(given, bool) == isinstance(wanted, bool)


def is_right(message: Json, case: Json) -> bool:
    [(name, wanted)] = case["ground_truth"][0].items()
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    try:
        return [call["name"] for call in calls] == [wire_name(name)] and matches(
            json.loads(calls[0]["arguments"]), wanted
        )
    except ValueError:
        return False


def score(name: str, base_url: str, model: str | None, cases: list[Json]) -> None:
    right = called = failed = 0
    with httpx.Client(base_url=base_url, timeout=600) as client:
        began = time.perf_counter()
        for case in cases:
            functions = [as_json_schema(f) | {"name": wire_name(f["name"])} for f in case["function"]]
            body = {"messages": case["question"][0], "temperature": 0, "max_tokens": MAX_TOKENS}
            body["tools"] = [{"type": "function", "function": function} for function in functions]
            try:
                response = client.post("chat/completions", json=body | ({"model": model} if model else {}))
                message = response.raise_for_status().json()["choices"][0]["message"]
            except (httpx.HTTPStatusError, httpx.RemoteProtocolError) as error:
                print(f"{name}, {case['id']}: {error}", file=sys.stderr)
                failed += 1
                continue
            called += bool(message.get("tool_calls"))
            right += is_right(message, case)
        seconds = time.perf_counter() - began
    accuracy = f"{right} of {len(cases)} right ({right / len(cases):.0%})"
    print(f"{name}: {accuracy}, {called} with a call, {failed} errors, {seconds:.1f} s")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("servers", nargs="+", metavar="NAME=BASE_URL")
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--model", help="left out, each server uses the model that it was started with")
    options = parser.parse_args(argv)
    if not all("=" in server for server in options.servers):
        parser.error("give each server as NAME=BASE_URL")
    cases = load_cases(options.cases)
    for server in options.servers:
        name, _, base_url = server.partition("=")
        score(name, base_url, options.model, cases)


if __name__ == "__main__":
    main()
