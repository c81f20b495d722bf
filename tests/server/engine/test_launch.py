"""Two ranks on this machine."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.process import run, served
from tests.support.tiny import save_tiny, tiny_card

HOSTS = ("--hosts", "127.0.0.1,127.0.0.1")
NO_EOS = dict.fromkeys(tiny_card().vocabulary().eos, -100)
EVEN = {"num_key_value_heads": 2, "linear_num_key_heads": 2}
UNEVEN = {"num_hidden_layers": 4, "num_attention_heads": 3, "num_key_value_heads": 3}  # Needs a pipeline.


def body(number, **fields):
    messages = [
        {"role": "system", "content": "A shared opening. " * 9},
        {"role": "user", "content": f"Task {number}."},
    ]
    return {
        "messages": messages,
        "temperature": number % 2,
        "seed": 1,
        "logit_bias": NO_EOS,
        "return_tokens": True,
        **fields,
    }


def replies(url, predictions):
    def one(number):
        prediction = {"type": "content", "content": predictions[number]}
        return httpx.post(
            f"{url}/chat/completions", json=body(number, max_tokens=30, prediction=prediction), timeout=100
        ).json()

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(one, range(4)))


def ranks(process):
    found = [
        child for child in psutil.Process(process.pid).children(recursive=True) if child.cmdline()[1] == "-m"
    ]
    return sorted(found, key=lambda child: child.environ()["MLX_RANK"])


@pytest.mark.parametrize(
    ("architecture", "changes", "victim"),
    [("llama", EVEN, 0), ("qwen3_5", EVEN, 1), ("qwen3_5", UNEVEN, 1)],
)
def test_two_ranks_give_the_same_tokens_as_one_and_die_together(tmp_path, architecture, changes, victim):
    folder = save_tiny(tmp_path, architecture, **changes)
    with served(folder, "--fill", "off") as (_, url):
        expected = [reply["choices"][0] for reply in replies(url, ["x"] * 4)]
    with served(folder, "--cost-curve", "m4-pro", *HOSTS) as (process, url):
        sharded = replies(url, [choice["message"]["content"] + "?" for choice in expected])
        assert [[t["id"] for t in r["choices"][0]["tokens"]] for r in sharded] == [
            [t["id"] for t in c["tokens"]] for c in expected
        ]
        assert sum(reply["usage"]["fill"]["guessed"] for reply in sharded)
        assert sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in sharded)

        both = ranks(process)
        with httpx.stream("POST", f"{url}/chat/completions", json=body(1, stream=True)) as response:
            lines = response.iter_lines()
            next(lines)
            both[victim].kill()
            killed = time.monotonic()
            if victim:
                assert "error" in json.loads(
                    [line for line in lines if "{" in line][-1].removeprefix("data: ")
                )
        assert process.wait(10) == 1
        assert not psutil.wait_procs(both, timeout=10 - (time.monotonic() - killed))[1]


def test_a_signal_ends_every_rank_cleanly(tmp_path, capfd):
    with served(save_tiny(tmp_path, **EVEN), *HOSTS) as (process, _):
        both = ranks(process)
        process.terminate()
        assert process.wait(10) == 0
        assert not psutil.wait_procs(both, timeout=5)[1]
    log = capfd.readouterr().err
    assert "Loading" in log and not re.search("stopped|exited with|Lost", log)


@pytest.mark.parametrize(
    ("architecture", "changes", "cause"),
    [
        ("lfm2", {}, "does not support any sharding"),
        ("llama", UNEVEN, "num_attention_heads is 3"),
    ],
)
def test_a_model_that_cannot_be_sharded_gets_a_clear_message(tmp_path, architecture, changes, cause):
    result = run("serve", save_tiny(tmp_path, architecture, **changes), "--port", "0", *HOSTS)
    assert result.returncode == 1
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
