"""Faults stay local, and the engine says so when it cannot go on."""

import threading

import pytest

from mlx_fill.parsers import Parser
from mlx_fill.server.engine.model.model import Model
from mlx_fill.server.engine.step.sampler import Sampler
from mlx_fill.server.engine.step.sequence import Sequence
from tests.support.serving import Generation, generate, scripted_backend
from tests.support.talk import ask

STORY = "Once upon a time, a small boat left the harbour at dawn and sailed towards distant islands."


@pytest.mark.parametrize(("part", "method"), [(Parser, "feed"), (Sampler, "sample"), (Sampler, "__init__")])
def test_a_fault_in_one_reply_fails_that_reply_alone(monkeypatch, part, method):
    original, calls = getattr(part, method), iter(range(1000))

    def faulty(*args, **kwargs):
        if next(calls) == 1:
            raise RuntimeError("planted")
        return original(*args, **kwargs)

    with scripted_backend(STORY, fill="off") as backend:
        monkeypatch.setattr(part, method, faulty)
        results = [generation.wait() for generation in [Generation(backend, ask("Go.")) for _ in range(3)]]
        assert backend.healthy()
    assert sorted(each.error or each.message.content for each in results) == [
        "Generation failed: planted",
        STORY,
        STORY,
    ]


def test_a_failed_pass_fails_its_replies_and_the_engine_goes_on():
    def script(prompt):
        if "Break." in prompt:
            raise RuntimeError("planted")
        return STORY

    with scripted_backend(script) as backend:
        assert "planted" in Generation(backend, ask("Break.")).wait().error
        assert generate(backend, ask("Go.")).message.content == STORY


def test_when_no_pass_works_every_request_gets_an_error_and_health_fails(monkeypatch):
    with scripted_backend(STORY, max_batch=1) as backend:
        monkeypatch.setattr(Model, "forward", lambda *_: 1 / 0)
        results = [generation.wait() for generation in [Generation(backend, ask("Go.")) for _ in range(3)]]
    assert all(each.error for each in results)
    assert not backend.healthy()


def test_plain_decoding_starts_each_pass_before_reading_the_last_token(monkeypatch):
    ahead, original = [], Sequence.catch_up
    monkeypatch.setattr(Sequence, "catch_up", lambda self: ahead.append(1) or original(self))
    with scripted_backend(STORY, fill="off") as backend:
        generation = generate(backend, ask("Go."))
    assert generation.message.content == STORY
    assert len(ahead) >= generation.tally.completion_tokens - 3


def test_a_stream_keeps_flowing_while_a_long_prompt_is_prefilled():
    with scripted_backend(STORY * 20, fill="off") as backend:
        started, order = threading.Event(), []
        backend.start(ask("Go."), lambda _: (order.append("stream"), started.set()))
        started.wait()
        late = Generation(backend, ask("word " * 3000, max_tokens=1)).wait()
    assert max(late.tally.passes) <= 256 < late.tally.prompt_tokens
    assert len(order) > 10


def test_characters_that_span_tokens_arrive_whole():
    with scripted_backend("Příliv 🌊 𠮷") as backend:
        assert generate(backend, ask("Go.")).message.content == "Příliv 🌊 𠮷"


def test_a_limit_of_no_tokens_caches_the_prompt_and_writes_nothing():
    with scripted_backend(STORY) as backend:
        warming, after = generate(backend, ask(STORY, max_tokens=0)), generate(backend, ask(STORY))
    assert (warming.ids, warming.finish.reason, warming.tally.completion_tokens) == ([], "length", 0)
    assert after.tally.cached_tokens == after.tally.prompt_tokens - 1
