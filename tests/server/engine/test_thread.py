"""Faults stay local, and the engine says so when it cannot go on."""

import gc
import re
import subprocess
import threading
import time

import httpx
import mlx.core as mx
import pytest

from mlx_fill.fill.guess import Guess
from mlx_fill.parsers import Parser
from mlx_fill.server.engine.draft.making import DraftWeights
from mlx_fill.server.engine.model.model import Model
from mlx_fill.server.engine.step.sampler import Sampler
from mlx_fill.server.engine.step.sequence import Sequence
from mlx_fill.server.reply.reply import Reply
from tests.support.process import COMMAND
from tests.support.serving import Generation, backend_for, generate, scripted_backend
from tests.support.talk import ask
from tests.support.tiny import save_tiny, tiny, tiny_card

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
    ahead, original = [], Sequence.segment_after
    monkeypatch.setattr(Sequence, "segment_after", lambda *args: ahead.append(1) or original(*args))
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


def test_an_engine_that_stands_still_fails_its_requests_and_its_health(monkeypatch):
    freed = threading.Event()
    with scripted_backend(STORY, stall_seconds=0.5, max_batch=1) as backend:
        monkeypatch.setattr(Parser, "feed", lambda *_, **__: freed.wait(60) and [])
        results = [generation.wait() for generation in [Generation(backend, ask("Go.")) for _ in range(2)]]
        assert [each.error for each in results] == ["The engine has stopped making progress."] * 2
        assert not backend.healthy()
    freed.set()


def test_a_long_prefill_is_progress(monkeypatch):
    forward = Model.forward
    with scripted_backend(STORY, stall_seconds=1, prefill_chunk=100) as backend:
        monkeypatch.setattr(Model, "forward", lambda *args: time.sleep(0.1) or forward(*args))
        assert generate(backend, ask("word " * 2000, max_tokens=1)).finish


@pytest.mark.parametrize("ends_by", ["stall", "signal"])
def test_a_process_whose_engine_spins_ends(tmp_path, ends_by):
    spin = (
        "import mlx_fill.server.reply.reply as r; r.Reply.write = lambda *_: [0 for _ in iter(int, 1) if 0]; "
    )
    stall_seconds = {"stall": 1, "signal": 600}[ends_by]
    flags = ["--port", "0", "--drain-seconds", "0", "--stall-seconds", str(stall_seconds)]
    command = [*COMMAND[:-1], spin + COMMAND[-1], "serve", str(save_tiny(tmp_path)), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline())[0]
            body = {"messages": [{"role": "user", "content": "Hi."}], "stream": True}
            with httpx.stream(
                "POST", f"{url}/chat/completions", json=body, timeout=60, trust_env=False
            ) as reply:
                if ends_by == "signal":
                    time.sleep(0.5)
                    process.terminate()
                assert b'"error"' in reply.read()
            if ends_by == "stall":
                assert httpx.get(url.replace("/v1", "/health"), trust_env=False).status_code == 503
            assert process.wait(60) == 1
        finally:
            process.kill()


def test_a_wrong_guess_does_not_stop_the_next_pass_from_running_ahead(monkeypatch):
    ahead, original = [], Sequence.segment_after
    monkeypatch.setattr(Sequence, "segment_after", lambda *args: ahead.append(1) or original(*args))
    wrong = Guess([7], [0.9], ["planted"])
    monkeypatch.setattr(Reply, "propose", lambda reply, _: wrong if len(reply.written) % 8 < 2 else Guess())
    with scripted_backend(STORY * 4) as backend:
        generation = generate(backend, ask("Go."))
    assert len(ahead) >= generation.passes - 2 * generation.tally.guessed["planted"] - 2


def test_a_closed_model_gives_its_memory_back(architecture):
    gc.collect()
    mx.clear_cache()
    before = mx.get_active_memory()
    with backend_for(
        lambda: tiny(architecture), tiny_card(), lambda: DraftWeights(tiny(architecture), "twin")
    ) as backend:
        for generation in [Generation(backend, ask(f"Go {n}.", max_tokens=60)) for n in range(2)]:
            generation.wait()
        loaded = mx.get_active_memory()
    assert mx.get_active_memory() - before < 0.01 * (loaded - before)
