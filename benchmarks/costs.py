"""Times fill's and the server's own work, with no real model in the way: `python -m benchmarks.costs`."""

import json
import random
import statistics
import subprocess
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import httpx
import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache

from mlx_fill.configs.curves import MAC_CURVES
from mlx_fill.configs.lru import digest
from mlx_fill.fill import planner
from mlx_fill.fill.filler import Fill
from mlx_fill.fill.guess import Context
from mlx_fill.parsers.events import Position, Section
from mlx_fill.server.cli.timing.report import hardware
from mlx_fill.server.engine.model.model import Model
from tests.support.cards import make_card, own_template, qwen_tokenizer
from tests.support.serving import backend_for, http_server
from tests.support.talk import tool

CARD = make_card(own_template("qwen_xml"), tokenizer=qwen_tokenizer(), context=200_000)
VOCABULARY = CARD.vocabulary()


class Instant(nn.Module):
    """Next to no work: it goes through 3,800 tokens in a fixed random order, so it copies nothing."""

    def __init__(self) -> None:
        super().__init__()
        order = random.Random(0).sample(range(296, 4096), 3800)
        self._next = mx.full(len(VOCABULARY), order[0])
        self._next[mx.array(order)] = mx.array(order[1:] + order[:1])

    def make_cache(self) -> list[KVCache]:
        return [KVCache()]

    def __call__(self, inputs: mx.array, cache: list[KVCache]) -> mx.array:
        cache[0].update_and_fetch(*[inputs[:, None, :, None].astype(mx.float32)] * 2)
        return mx.equal(self._next[inputs][..., None], mx.arange(4096)).astype(mx.float32)


def milliseconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)


def history(tokens: int) -> list[str]:
    """Python's own library, in messages of about 400 tokens."""
    text = "".join(p.read_text() for p in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-d]*.py")))
    text = VOCABULARY.decode(VOCABULARY.encode(text[: 6 * tokens])[:tokens])
    return [text[at : at + 1700] for at in range(0, len(text), 1700)]


def rows() -> None:
    types = {"path": "string", "query": "string", "limit": "integer", "recursive": "boolean"}
    tools = [
        tool(f"server_{n % 9}_action_{n}", n % 2, description="Acts. " * 30, **types) for n in range(128)
    ]
    fill = Fill(VOCABULARY, "all")
    cold, warm = (milliseconds(lambda: fill.plan(digest(tools), CARD.template.oracle, tools)) for _ in "12")
    print(f"Rows for 128 tools: {cold:.0f} ms to compile, {warm:.2f} ms from the cache")


def guesses() -> None:
    curve, position = MAC_CURVES["m4-pro"], Position(Section.CONTENT, True)
    *old, new = history(100_000)
    for passages in (old[:2], old):
        fill = Fill(VOCABULARY, "all")
        cold = milliseconds(lambda: fill.filler(None, Context(passages)))  # noqa: B023
        turn = milliseconds(lambda: fill.filler(None, Context([*passages, new])))  # noqa: B023
        print(f"{len(passages)} messages: indexed in {cold:.1f} ms, and one more in {turn:.1f} ms")
        words = " ".join(new.split()).split()
        random.Random(0).shuffle(words)
        for name, reply in (("copying", passages[-1]), ("not copying", " ".join(words))):
            filler, times = fill.filler(None, Context(passages)), []
            for token in VOCABULARY.encode(reply):
                started = time.process_time()
                filler.advance(token, (), position)
                planner.choose_widths([filler.propose(position, planner.appetite(curve, 1))], 1, curve)
                times.append(1000 * (time.process_time() - started))
            print(f"  choosing a guess, {name}: {statistics.mean(times):.3f} ms a step")


def server() -> None:
    messages = [
        {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(history(100_000))
    ]
    with (
        backend_for(Instant, CARD, cost_curve="m2-pro") as backend,
        http_server(backend) as served,
    ):
        client = httpx.Client(base_url=served.url, timeout=600)

        def ask(messages: list[dict[str, str]], tokens: int, **fields: object) -> httpx.Response:
            body = {"messages": messages, "max_tokens": tokens, "temperature": 0, **fields}
            return client.post("chat/completions", json=body).raise_for_status()

        ask([*messages, {"role": "user", "content": "Go."}], 1)
        firsts: list[float] = []
        forward = Model.forward
        with patch.object(
            Model, "forward", lambda *args: firsts.append(time.perf_counter()) or forward(*args)
        ):
            waits = []
            for number in range(5):
                messages += [
                    {"role": "user", "content": "Go."},
                    {"role": "assistant", "content": str(number)},
                ]
                firsts.clear()
                started = time.perf_counter()
                usage = ask([*messages, {"role": "user", "content": "Go."}], 1).json()["usage"]
                waits.append(1000 * (firsts[0] - started))
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        print(f"From request to first pass, {cached} tokens cached: {statistics.median(waits):.0f} ms")

        module, token = Instant(), mx.array([[5]])
        cache = module.make_cache()
        bare = milliseconds(lambda: [mx.eval(module(token, cache).argmax(-1)) for _ in range(3000)]) / 3000
        # The client is a process of its own, so that it takes none of the server's time.
        body = json.dumps({"messages": messages[-2:-1], "max_tokens": 3000, "temperature": 0, "stream": True})
        curl = ["curl", "-sSf", "-o", "/dev/null", f"{served.url}/chat/completions", "-d", body]
        total = milliseconds(lambda: subprocess.run(curl, check=True)) / 3000
        print(f"Streaming: {total - bare:.3f} ms a token beyond the model's {bare:.3f}")


if __name__ == "__main__":
    print(hardware())
    rows()
    guesses()
    server()
