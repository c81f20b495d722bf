"""Times long histories over HTTP under real templates: `python -m benchmarks.histories TEMPLATE.jinja ...`.

The vocabulary is SmolLM2's, with each template's markers as control tokens. Each request has a new server.
"""

import argparse
import gc
import json
import logging
import sys
import time
from pathlib import Path

import tests.conftest  # noqa: F401  It loads the BLAS, which must come before MLX.
from mlx_fill.server.api.http.limits import LIMITS
from mlx_fill.server.models.startup import calm_the_collector
from tests.server.api.support import CHAT, WEATHER, client_for
from tests.support.cards import make_card, markers_in
from tests.support.serving import scripted_server

CONTEXT_TOKENS = 131_072


def tool_loop(calls: int) -> dict:
    messages: list[dict] = [{"role": "user", "content": "Find the warmest town."}]
    for number in range(calls):
        function = {"name": "get_weather", "arguments": json.dumps({"city": f"Town {number}"})}
        call = {"id": f"call_{number}", "function": function}
        messages.append({"role": "assistant", "reasoning_content": "Next.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": f"{number % 30} degrees."})
    return {"messages": messages, "tools": [WEATHER[CHAT]]}


def small_talk(count: int) -> dict:
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[number % 2], "content": f"No. {number}"} for number in range(count)]}


def timed(source: str, context: int, path: str, body: dict) -> tuple[dict, float]:
    card = make_card(source, markers_in(source), context=context)
    with scripted_server("", card) as served, client_for(served) as http:
        content = json.dumps(body)
        gc.unfreeze()  # The last server's.
        gc.collect()
        calm_the_collector()
        began = time.perf_counter()
        reply = http.post(path, content=content).json()
        return reply, time.perf_counter() - began


def refusal_seconds(source: str, context: int, body: dict) -> float:
    reply, seconds = timed(source, context, CHAT, body)
    assert reply["error"]["code"] == "context_length_exceeded", reply
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", nargs="+", type=Path)
    logging.disable(logging.ERROR)
    print("| Template | 500 calls rendered, s | One token over, s | Most calls, s | Most messages, s |")
    print("|---|--:|--:|--:|--:|")
    slowest, most = 0.0, LIMITS.messages - 1
    for path in parser.parse_args().templates:
        source = path.read_text()
        rendered, seconds = timed(source, CONTEXT_TOKENS, f"{CHAT}/render", tool_loop(500))
        refusals = [
            refusal_seconds(source, rendered["count"], tool_loop(500)),
            refusal_seconds(source, CONTEXT_TOKENS, tool_loop(most // 2)),
            refusal_seconds(source, CONTEXT_TOKENS, small_talk(most)),
        ]
        print(f"| {path.stem} |", *(f"{figure:.2f} |" for figure in (seconds, *refusals)), flush=True)
        slowest = max(slowest, *refusals)
    sys.exit(None if slowest < 1 else f"A refusal took {slowest:.2f} s.")


if __name__ == "__main__":
    main()
