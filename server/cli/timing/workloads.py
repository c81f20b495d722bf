"""The workloads. Each plays one round against one server; the same seed gives the same requests."""

import json
import time
import tomllib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import MappingProxyType

from mlx_fill.server.cli.timing import prompts
from mlx_fill.server.cli.timing.client import Answer, Client, Json
from mlx_fill.server.cli.timing.prompts import Deck
from mlx_fill.server.cli.timing.runs import Run

MakeRequest = Callable[[Deck], Json]


@dataclass(frozen=True, slots=True)
class Round:
    seconds: float
    answers: list[Answer]


@dataclass(frozen=True, slots=True)
class Workload:
    summary: str
    play: Callable[[Client, Deck], Round]
    warm_up: (
        MakeRequest | None
    )  # Sent once, untimed, so that every server has the system prompt and tools cached.


def _in_turn(draw: MakeRequest, count: int, client: Client, deck: Deck) -> Round:
    return _summed([client.ask(draw(deck)) for _ in range(count)])


def _at_once(draw: MakeRequest, count: int, client: Client, deck: Deck) -> Round:
    bodies, started = [draw(deck) for _ in range(count)], time.perf_counter()
    with ThreadPoolExecutor(count) as pool:
        answers = list(pool.map(client.ask, bodies))
    return Round(time.perf_counter() - started, answers)


def _loop(client: Client, deck: Deck) -> Round:
    """A small model cannot plan ten steps, so the next errand follows each result."""
    messages, answers = [prompts.SYSTEM], []
    for _ in range(10):
        messages.append(prompts.user(deck.fresh(prompts.errand)))
        result = json.dumps({"status": "ok", "id": deck.chance.randrange(1000)})
        answers.append(client.ask({"messages": messages, "tools": prompts.TOOLS, "max_tokens": 80}))
        messages.append(answers[-1].as_message())
        messages += [
            {"role": "tool", "tool_call_id": call["id"], "content": result} for call in answers[-1].calls
        ]
    return _summed(answers)


def transcript() -> Run:
    """A model-written coding conversation."""
    recorded = tomllib.loads(Path(__file__).with_name("transcript.toml").read_text(encoding="utf-8"))
    tools = [
        prompts.function(tool["name"], tool["description"], **tool["types"]) for tool in recorded["tools"]
    ]
    messages = [{"role": "system", "content": recorded["system"]}]
    for number, turn in enumerate(recorded["turns"]):
        if "user" in turn:
            messages.append(prompts.user(turn["user"]))
        reply = {
            "role": "assistant",
            "content": turn.get("content", ""),
            "reasoning_content": turn["reasoning"],
        }
        messages.append(reply)
        if "tool" in turn:
            function = {"name": turn["tool"], "arguments": json.dumps(turn["arguments"])}
            reply["tool_calls"] = [{"id": f"call{number}", "type": "function", "function": function}]
            messages.append({"role": "tool", "tool_call_id": f"call{number}", "content": turn["result"]})
    return Run("the transcript", tools, messages)


def _mixed(client: Client, _: Deck) -> Round:
    run = transcript()
    requests = ({"messages": turn.request["messages"], "tools": run.tools} for turn in run.turns())
    return _summed([client.ask(request | {"max_tokens": 600}) for request in requests])


def _summed(answers: list[Answer]) -> Round:
    return Round(sum(answer.seconds for answer in answers), answers)


WORKLOADS: Mapping[str, Workload] = MappingProxyType(
    {
        "calls": Workload("six short tool calls", partial(_in_turn, prompts.call, 6), prompts.call),
        "edits": Workload("two functions rewritten", partial(_in_turn, prompts.edit, 2), prompts.prose),
        "prose": Workload("two answers of 96 tokens", partial(_in_turn, prompts.prose, 2), prompts.prose),
        "loop": Workload("a ten-turn tool loop", _loop, prompts.call),
        "json": Workload(
            "four strict JSON answers", partial(_in_turn, prompts.typed_answer, 4), prompts.typed_answer
        ),
        "burst": Workload("six short calls at once", partial(_at_once, prompts.call, 6), prompts.call),
        "streams": Workload(
            "eight prose streams at once", partial(_at_once, prompts.prose, 8), prompts.prose
        ),
        "mixed": Workload("a coding transcript's turns", _mixed, None),
    }
)


def play(name: str, players: Mapping[Client, Deck], rounds: int) -> list[list[Round]]:
    """Each server's rounds. The servers take turns, so that a machine that warms up slows them alike."""
    workload = WORKLOADS[name]
    for client, deck in players.items():
        if workload.warm_up:
            client.ask(workload.warm_up(deck) | {"max_tokens": 4})
    played = [[workload.play(*player) for player in players.items()] for _ in range(rounds)]
    return [list(own) for own in zip(*played, strict=True)]
