import gc
import json
import logging
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import mlx.core as mx
import psutil
import pytest
from mlx.utils import tree_flatten
from mlx_lm import load
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.settings import Settings
from mlx_fill.server.engine.model import loading
from mlx_fill.server.engine.model.model import Model
from mlx_fill.server.engine.survey import survey
from tests.server.api.support import (
    CHAT,
    DIALECTS,
    RESPONSES,
    asking,
    client_for,
    events_of,
    eventually,
    refusal,
    streamed,
    whole,
)
from tests.support.encoders import write_encoder
from tests.support.serving import models_server
from tests.support.tiny import ARCHITECTURES, save_tiny, tiny

COMPLETIONS = "/v1/completions"
FOR_ONE_GB = 0.0014  # A tiny model's weights take 0.7 MB.
REQUESTS = int(os.environ.get("SWAP_REQUESTS", "32"))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    made = {name: save_tiny(root / name, seed=seed) for seed, name in enumerate("ab")}
    return made | {name: write_encoder(root, name) for name in ("bert", "bert-reranker")}


@contextmanager
def serving(tables, **settings):
    """A table may be just its folder."""
    tables = {name: table if isinstance(table, dict) else {"model": table} for name, table in tables.items()}
    tables = {name: table | {"model": str(table["model"])} for name, table in tables.items()}
    with models_server(models=tables, fill="off", **settings) as served, client_for(served) as http:
        http.served = served
        yield http


def swapping(folders, **settings):
    return serving({"a": folders["a"], "b": folders["b"]}, total_memory_gb=FOR_ONE_GB, **settings)


def completing(model, **fields):
    return {"model": model, "prompt": "import re", "max_tokens": 6, "temperature": 0} | fields


def text(http, model, **fields):
    return whole(http, COMPLETIONS, completing(model, **fields))["choices"][0]["text"]


def states(http):
    return {model["id"]: model["state"] for model in http.get("/v1/models").json()["data"]}


@contextmanager
def keeping_busy(http, name):
    [model] = [model for model in http.served.registry.models if model.found.offer.name == name]
    claim = http.served.registry._residency.claim(model.slot)
    claim.ready.result(20)
    yield
    claim.release()


@pytest.fixture(scope="module")
def four(folders):
    tables = {
        "a": folders["a"],
        "Team/B": {"model": folders["b"], "aliases": ["gpt-4o"], "max_tokens": 2, "context_tokens": 99},
        "embedder": folders["bert"],
        "ranker": folders["bert-reranker"],
    }
    with serving(tables) as http:
        yield http


def test_only_the_first_loads_at_start_and_the_list_says_so(folders):
    with serving({"a": folders["a"], "e": folders["bert"], "b": folders["b"]}) as http:
        listed = [(m["id"], m["kind"], m["state"]) for m in http.get("/v1/models").json()["data"]]
        assert listed == [("a", "chat", "loaded"), ("b", "chat", "unloaded"), ("e", "embedding", "unloaded")]
        # None of these needs the weights.
        assert http.get("/v1/models/b").json()["max_model_len"] == 32_768
        assert whole(http, "/tokenize", {"model": "b", "prompt": "import"})["count"]
        assert (
            refusal(http, COMPLETIONS, completing("b", prompt=[5] * 40_000))["code"]
            == "context_length_exceeded"
        )
        assert states(http)["b"] == "unloaded"
        assert text(http, "a") != text(http, "b")
        assert states(http) == {"a": "loaded", "b": "loaded", "e": "unloaded"}


@pytest.mark.parametrize("name", ["Team/B", "gpt-4o", "team/b", "b"])
def test_every_dialect_reaches_a_model_by_any_of_its_names(four, name):
    for path in DIALECTS:
        assert whole(four, path, asking(path, model=name))["model"] == "Team/B"
    assert four.get("/status").json()["recent"][0]["model"] == "Team/B"


def test_model_has_its_own_settings(four):
    for name, tokens in (("b", 2), ("a", 5)):
        reply = whole(four, COMPLETIONS, completing(name, max_tokens=None if name == "b" else 5))
        assert reply["usage"]["completion_tokens"] == tokens
    assert [four.get(f"/v1/models/{name}").json()["max_model_len"] for name in "ab"] == [32_768, 99]


def test_unknown_chat_name_goes_to_the_default_and_is_logged_once(four, caplog):
    with caplog.at_level(logging.INFO, "mlx_fill"):
        assert [text(four, "some/other") for _ in range(2)] == [text(four, "a")] * 2
    assert caplog.text.count("No model is named 'some/other', so a answers") == 1


def test_retrieval_is_answered_only_by_the_model_that_it_names(four):
    assert whole(four, "/v1/embeddings", {"model": "embedder", "input": "a"})["model"] == "embedder"
    assert len(whole(four, "/v1/rerank", {"query": "a", "documents": ["b", "c"]})["results"]) == 2
    for name in ("text-embedding-3-small", "a", "ranker"):
        error = refusal(four, "/v1/embeddings", {"model": name, "input": "a"}, 404)
        assert error["code"] == "model_not_found" and "This server has embedder." in error["message"]
    assert "/v1/embeddings" in refusal(four, CHAT, asking(CHAT, model="embedder"))["message"]


def test_stored_response_can_be_continued_by_another_model(four):
    first = whole(four, RESPONSES, asking(RESPONSES, model="a", max_output_tokens=2))
    second = whole(four, RESPONSES, {"model": "b", "input": "Go", "previous_response_id": first["id"]})
    assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"]


def test_server_of_an_encoder_alone_says_that_it_cannot_chat(folders):
    with serving({"e": folders["bert"]}) as http:
        assert states(http) == {"e": "loaded"} and http.get("/status").json()["load"]["running"] == 0
        assert "no chat model" in refusal(http, CHAT, asking(CHAT), 404)["message"]


def test_interleaved_requests_all_get_their_own_models_reply(folders):
    with swapping(folders) as http:
        expected = {name: text(http, name) for name in "ab"}
        assert expected["a"] != expected["b"] and states(http) == {"a": "unloaded", "b": "loaded"}

        def ask(number):
            rng = random.Random(number)
            name, how = rng.choice("ab"), rng.choice(["whole", "stream", "disconnect"])
            if how == "whole":
                assert text(http, name) == expected[name]
            elif how == "stream":
                chunks = streamed(http, COMPLETIONS, completing(name))
                assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected[name]
            else:
                with http.stream(
                    "POST", COMPLETIONS, json=completing(name, stream=True, max_tokens=200)
                ) as reply:
                    assert next(events_of(COMPLETIONS, reply.iter_lines()))["model"] == name

        with ThreadPoolExecutor(6) as pool:
            list(pool.map(ask, range(REQUESTS)))
        eventually(lambda: not any(map(http.get("/status").json()["load"].get, ("running", "waiting"))))


def test_stream_has_heartbeats_while_it_waits_for_a_swap(folders):
    with swapping(folders, heartbeat_seconds=0.02) as http:
        with keeping_busy(http, "a"):
            reply = http.send(
                http.build_request("POST", COMPLETIONS, json=completing("b", stream=True)), stream=True
            )
            chunks = events_of(COMPLETIONS, reply.iter_lines())
            assert [next(chunks)["choices"][0]["text"] for _ in range(4)] == [""] * 4
            assert http.get("/status").json()["load"]["waiting"] == 1
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text(http, "b")


def test_embedding_waits_for_a_swap_and_gives_up_its_place_when_its_client_leaves(folders):
    def waiting():
        return registry._residency.waiting_jobs(registry.models[1].slot)

    needs = [3 * loading.estimate_weight_bytes(folders["bert"]), loading.estimate_weight_bytes(folders["a"])]
    total_gb = (max(needs) + min(needs) / 2) / 1e9
    tables = {"a": {"model": folders["a"], "memory_gb": 1e-3}, "e": folders["bert"]}
    with serving(tables, total_memory_gb=total_gb + 1.25e-3) as http, ThreadPoolExecutor() as pool:
        registry = http.served.registry
        with keeping_busy(http, "a"):
            with pytest.raises(httpx.ReadTimeout):
                http.post("/v1/embeddings", json={"input": "a"}, timeout=0.2)
            eventually(lambda: not waiting())
            patient = pool.submit(whole, http, "/v1/embeddings", {"input": "a"})
            eventually(waiting)
        assert patient.result()["data"] and states(http) == {"a": "unloaded", "e": "loaded"}


def test_long_reply_does_not_hold_up_a_model_that_fits_beside_it(four):
    endless = completing("a", stream=True, max_tokens=30_000, logit_bias={"5": 100})
    with four.stream("POST", COMPLETIONS, json=endless):
        assert text(four, "b") and whole(four, "/v1/embeddings", {"input": "a"})["data"]
        assert [record["model"] for record in four.get("/status").json()["live"]] == ["a"]


def test_swaps_give_their_memory_back(folders):
    def held():
        text(http, "b"), text(http, "a")
        gc.collect()
        return mx.get_active_memory() - outside, psutil.Process().num_threads()

    gc.collect()
    outside = mx.get_active_memory()
    with swapping(folders) as http:
        (before, threads), *_, (after, threads_after) = (held() for _ in range(5))
    assert after == pytest.approx(before, rel=0.05) and threads_after < threads + 4


def test_conversation_is_warm_after_a_swap(folders, tmp_path):
    def cached(name):
        usage = whole(http, COMPLETIONS, completing(name, prompt=list(range(5, 105))))["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    with swapping(folders, cache_dir=tmp_path) as http:
        assert list(map(cached, "abab")) == [0, 0, 99, 99]


def test_model_that_cannot_load_fails_only_its_own_requests(folders, tmp_path):
    (save_tiny(tmp_path / "cut") / "model.safetensors").write_bytes(b"cut short")
    late = {"model": folders["b"], "cache_dir": tmp_path / "cut/config.json"}  # Only its engine finds out.
    with serving({"a": folders["a"], "cut": tmp_path / "cut", "late": late}) as http:
        assert (
            "cut failed to load. Cannot load" in refusal(http, COMPLETIONS, completing("cut"), 500)["message"]
        )
        assert "cache folder" in streamed(http, COMPLETIONS, completing("late"))[-1]["error"]["message"]
        assert text(http, "a") and http.get("/health").is_success
        assert states(http) == {"a": "loaded", "cut": "failed", "late": "failed"}


def test_engine_that_stops_among_several_is_loaded_anew(folders):
    with serving({"a": folders["a"], "b": folders["b"]}) as http:
        expected = text(http, "a")
        http.served.registry.models[0].slot.resident.close()
        assert http.get("/health").is_success and text(http, "a") == expected


def test_only_model_is_unloaded_when_idle_and_comes_back(folders):
    with serving({"a": folders["a"]}, idle_seconds=0.01) as http:
        expected = text(http, "a")
        eventually(lambda: states(http) == {"a": "unloaded"})
        assert http.get("/health").is_success and text(http, "a") == expected


def test_shutdown_answers_those_that_wait_for_a_swap(folders):
    tables = {"a": folders["a"], "b": folders["b"]}
    with (
        serving(tables, total_memory_gb=FOR_ONE_GB) as http,
        keeping_busy(http, "a"),
        ThreadPoolExecutor() as pool,
    ):
        waiting = pool.submit(refusal, http, COMPLETIONS, completing("b"), 503)
        eventually(lambda: http.get("/status").json()["live"])
        http.served.server.should_exit = True
        assert waiting.result()["code"] == "shutdown"


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_survey_reads_no_weight_and_agrees_with_the_loaded_model(name, tmp_path):
    folder = save_tiny(tmp_path, name)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    width, footprint = survey(folder, Settings())
    assert mx.get_peak_memory() - before < loading.estimate_weight_bytes(folder) / 10
    model = Model(loading.load_module(folder, False))
    assert (width, footprint.token_bytes) == (model.width, model.footprint.token_bytes)
    # The loaded one also counts what undoes a recurrent layer's pass of four tokens.
    assert 0.8 * model.footprint.fixed_bytes < footprint.fixed_bytes <= model.footprint.fixed_bytes


def save_adapter(folder, base, **changes):
    """As `mlx_lm.lora` leaves it."""
    parameters = {"rank": 4, "scale": 2.0, "dropout": 0.5}
    module = tiny("llama", **changes).freeze()
    linear_to_lora_layers(module, 2, parameters)
    trained = tree_flatten(module.trainable_parameters())
    folder.mkdir()
    drawn = {
        name: 0.2 * mx.random.normal(w.shape, key=mx.random.key(n)) for n, (name, w) in enumerate(trained)
    }
    mx.save_safetensors(str(folder / "adapters.safetensors"), drawn)
    config = {"model": str(base), "fine_tune_type": "lora", "num_layers": 2, "lora_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def test_adapter_answers_as_mlx_lm_does_and_shares_no_cache_with_its_base(folders, tmp_path):
    adapter, ids = save_adapter(tmp_path / "adapter", folders["a"]), list(range(5, 105))
    module, tokenizer = load(folders["a"], adapter_path=str(adapter))
    written = []
    for _ in range(6):
        written.append(module(mx.array([ids + written]))[0, -1].argmax().item())
    tables = {"a": folders["a"], "tuned": {"model": folders["a"], "adapter_path": adapter}}
    with serving(tables, total_memory_gb=FOR_ONE_GB, cache_dir=tmp_path / "cache") as http:
        base = text(http, "a", prompt=ids)
        tuned = whole(http, COMPLETIONS, completing("tuned", prompt=ids))
        assert len(list((tmp_path / "cache").iterdir())) >= 1
    assert base != tuned["choices"][0]["text"] == tokenizer.decode(written)
    assert tuned["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_each_mistake_about_adapters_and_gguf_says_what_to_do(folders, tmp_path):
    def fault(*names, **settings):
        with pytest.raises(UserError) as caught, models_server(*names, **settings):
            pass
        return str(caught.value)

    adapter = save_adapter(tmp_path / "adapter", folders["a"], hidden_size=32)
    assert f"mlx-fill serve {folders['a']} --adapter-path {adapter}" in fault(adapter)
    assert "Cannot apply the adapter" in fault(folders["a"], adapter_path=adapter)
    assert "has no adapter_config.json" in fault(folders["a"], adapter_path=tmp_path)
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert "PEFT" in fault(adapter) and "PEFT" in fault(folders["a"], adapter_path=adapter)
    (tmp_path / "m.Q4_K_M.gguf").write_bytes(b"GGUF")
    for given in (tmp_path / "m.Q4_K_M.gguf", tmp_path, "someone/Model-GGUF", "someone/Model-GGUF:Q4_K_M"):
        assert "is in GGUF" in fault(given)
