"""Short requests go first, and long ones still get their turn. Time is counted in passes."""

import threading
import time

import pytest

from mlx_fill.server.engine.model.model import Model
from mlx_fill.server.values.generation import Sampling
from tests.support.serving import Generation, backend_for, generate
from tests.support.talk import ask
from tests.support.tiny import tiny, tiny_card

ENDLESS = Sampling(temperature=0, logit_bias=dict.fromkeys(tiny_card().vocabulary().eos, -100.0))
CHUNK = 128


@pytest.fixture
def passes(monkeypatch):
    """The width of every pass so far. `passes.gate` holds each one back while it is clear."""

    class Passes(list):
        gate, waiting = threading.Event(), threading.Event()

    widths, forward = Passes(), Model.forward
    widths.gate.set()

    def counted(model, segments):
        widths.append(sum(segment.tokens.size for segment in segments))
        if not widths.gate.is_set():
            widths.waiting.set()
        widths.gate.wait(60)
        return forward(model, segments)

    monkeypatch.setattr(Model, "forward", counted)
    return widths


def test_a_cached_request_behind_two_long_prompts_waits_for_one_chunk(passes):
    short = ask("Hi.", max_tokens=1)
    with backend_for(lambda: tiny("llama"), tiny_card(), prefill_chunk=CHUNK) as backend:
        generate(backend, short)
        passes.gate.clear()
        long = [Generation(backend, ask(word * 1000, max_tokens=1)) for word in ("one ", "two ")]
        passes.waiting.wait(60)
        start, ended = len(passes) - 1, []
        backend.start(short, lambda update: update.finish and ended.append(len(passes)))
        passes.gate.set()
        assert all(generation.wait().finish for generation in long)
    assert sum(passes[start : ended[0]]) < 2 * CHUNK


def test_a_stream_of_short_prompts_does_not_starve_a_long_one():
    with backend_for(lambda: tiny("llama"), tiny_card(), prefill_chunk=CHUNK) as backend:
        order = []
        backend.start(ask("long " * 200, max_tokens=1), lambda _: order.append("long"))
        for number in range(60):
            backend.start(ask(f"{number} " + "x " * 50, max_tokens=1), lambda _: order.append("short"))
        generate(backend, ask("last " * 400, max_tokens=1))
    assert order.index("long") < 40


def test_a_request_that_waits_for_memory_holds_up_none_that_fits_and_still_runs():
    memory_gb = Model(tiny("llama")).footprint.bytes_for(2600) / 1e9
    with backend_for(lambda: tiny("llama"), tiny_card(), memory_gb=memory_gb) as backend:
        first = Generation(backend, ask("a " * 600, sampling=ENDLESS))
        first.next()
        large = Generation(backend, ask("b " * 1700, max_tokens=1))
        assert generate(backend, ask("Hi.", max_tokens=1)).finish
        deadline = time.monotonic() + 5  # The load is counted when a step ends, after its replies are sent.
        while backend.load().waiting > 1 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert backend.load().waiting == 1
        first.cancel()
        assert large.wait().finish
