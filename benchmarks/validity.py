"""How many of a server's finished replies fit their schemas, as judged by `jsonschema`.

From the project's root: python -m benchmarks.validity http://127.0.0.1:8080/v1 [--requests 200]
"""

import argparse
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import httpx
from jsonschema import Draft202012Validator

from tests.parsers.grammar.support import SCHEMAS

AT_ONCE = 8
MAX_TOKENS = 80
KINDS = ("response_format", "required", "response_format", "named")


def request(number: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """A body, and the schema of what it asks for."""
    schema, kind = SCHEMAS[number // len(KINDS) % len(SCHEMAS)], KINDS[number % len(KINDS)]
    body: dict[str, Any] = {"messages": [{"role": "user", "content": "Record the tide at Brest."}]}
    body |= {"temperature": 1, "seed": number, "max_tokens": MAX_TOKENS}
    if kind == "response_format":
        wanted = {"name": "record", "schema": schema, "strict": True}
        return body | {"response_format": {"type": "json_schema", "json_schema": wanted}}, schema
    tool = {"type": "function", "function": {"name": "record", "parameters": schema, "strict": True}}
    choice = "required" if kind == "required" else {"type": "function", "function": {"name": "record"}}
    return body | {"tools": [tool], "tool_choice": choice}, schema


def verdict(client: httpx.Client, model: str, number: int) -> str:
    body, schema = request(number)
    choice = (
        client.post("chat/completions", json=body | {"model": model}).raise_for_status().json()["choices"][0]
    )
    if choice["finish_reason"] == "length":
        return "cut off"
    message = choice["message"]
    calls = [call["function"]["arguments"] for call in message.get("tool_calls") or ()]
    texts = calls if "tools" in body else [message.get("content") or ""]
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    try:
        if texts and all(validator.is_valid(json.loads(text)) for text in texts):
            return "valid"
    except ValueError:
        pass
    print(f"request {number}: {message}")
    return "invalid"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base_url")
    parser.add_argument("--requests", type=int, default=200)
    options = parser.parse_args()
    with httpx.Client(base_url=options.base_url, timeout=600) as client, ThreadPoolExecutor(AT_ONCE) as pool:
        model = client.get("models").raise_for_status().json()["data"][0]["id"]
        counts = Counter(pool.map(partial(verdict, client, model), range(options.requests)))
    finished = counts["valid"] + counts["invalid"]
    print(f"{model}: {finished} of {options.requests} replies finished, {counts['valid']} of them valid")
    raise SystemExit(bool(counts["invalid"] or not finished))


if __name__ == "__main__":
    main()
