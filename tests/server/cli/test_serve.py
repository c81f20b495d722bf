import json
import os
import signal
import socket
import subprocess
from itertools import takewhile

import httpx
import openai
import pytest

from mlx_fill.server.cli import main
from mlx_fill.server.models.startup import CPU_MODEL
from tests.support.process import COMMAND, run, served
from tests.support.tiny import save_tiny

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


def test_the_openai_sdk_completes_a_streamed_tool_loop_on_a_real_model():
    with served(CPU_MODEL) as (process, url):
        client = openai.OpenAI(base_url=url, api_key="none")
        messages, finals = [{"role": "user", "content": "Get the weather for Lima."}], []
        for _ in range(2):
            options = {"temperature": 0, "max_tokens": 60, "stream_options": {"include_usage": True}}
            with client.chat.completions.stream(
                model="any", messages=messages, tools=[WEATHER], **options
            ) as stream:
                finals.append(stream.get_final_completion())
            messages.append(message := finals[-1].choices[0].message)
            messages += [
                {"role": "tool", "tool_call_id": c.id, "content": "It is 21 degrees with light rain."}
                for c in message.tool_calls or ()
            ]
        process.terminate()
        assert process.wait(20) == 0
    called, answered = finals
    assert json.loads(called.choices[0].message.tool_calls[0].function.arguments) == {"city": "Lima"}
    assert (
        called.usage.fill["asserted"]
        and called.usage.fill["forward_passes"] < called.usage.completion_tokens / 2
    )
    assert "21" in answered.choices[0].message.content
    assert answered.usage.prompt_tokens_details.cached_tokens >= called.usage.total_tokens - 1


def failure(*argv):
    with pytest.raises(SystemExit) as exit:
        main(["serve", "--port", "0", *map(str, argv)])
    assert "\n" not in exit.value.code
    return exit.value.code


def test_each_mistake_gets_one_clear_line(tmp_path):
    assert "neither a folder nor" in failure("/no/such/folder")
    assert "no config.json" in failure(tmp_path)
    save_tiny(tmp_path, template=None)
    (tmp_path / "empty.jinja").touch()
    assert "is empty" in failure(tmp_path, "--chat-template", tmp_path / "empty.jinja")
    assert "No such file" in failure(tmp_path, "--chat-template", tmp_path / "missing.jinja")
    save_tiny(tmp_path)
    assert "unknown format" in failure(tmp_path, "--format", "sonnet")
    assert "--fill strict" in failure(tmp_path, "--fill", "strict", "--draft-model", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in failure(tmp_path, "--port", taken.getsockname()[1])
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    assert "Cannot load the model" in failure(tmp_path)


def test_a_failure_on_the_engines_thread_exits_with_status_1(tmp_path):
    result = run("serve", save_tiny(tmp_path), "--port", "0", "--cache-dir", tmp_path / "config.json")
    assert (result.returncode, "as the cache folder" in result.stderr) == (1, True)


def test_ctrl_c_while_the_model_loads_is_no_crash():
    with subprocess.Popen([*COMMAND, "serve", "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Loading" in line)
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == -signal.SIGINT


def test_a_models_own_code_is_not_run_unasked(tmp_path):
    save_tiny(tmp_path, model_file="custom.py")
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "--trust-remote-code" in failure(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_inspect_shows_the_format_the_rows_and_why_one_is_missing(tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps([WEATHER]))
    shown = run("inspect", CPU_MODEL, "--tools", tmp_path / "tools.json").stdout
    assert "format:   hermes" in shown
    assert """'<tool_call>' asserts '\\n{"name":', verifies ' "get_weather", "arguments":""" in shown
    assert "get_weather: no key rows" in shown


def test_start_up_says_what_it_found_and_ctrl_c_how_to_quit_now(tmp_path):
    models = [save_tiny(tmp_path / name) for name in "ab"]
    command = [*COMMAND, "serve", *models, "--port", "0", "--context-tokens", "30000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"MLX_FILL_PROT": "1"}, **pipes) as process:
        try:
            url = process.stdout.readline().split()[-1]
            said = {
                line[:14].strip(): line[14:].strip() for line in iter(process.stdout.readline, "Try it:\n")
            }
            body = {"prompt": "a", "stream": True, "logit_bias": {"5": 100}}
            with httpx.stream("POST", f"{url}/completions", json=body, trust_env=False):
                process.send_signal(signal.SIGINT)
                log = list(takewhile(lambda line: "Ctrl-C again to quit now" not in line, process.stderr))
                process.send_signal(signal.SIGINT)
                assert process.wait(8) == 0
        finally:
            process.kill()
    assert "MLX_FILL_PROT is not a setting" in log[0]
    assert said.pop("Memory").endswith("GB for caches") and said.pop("Budget")
    assert said == {
        "Page": url.removesuffix("v1"),
        "Context": "30,000 tokens (limited by --context-tokens; the model has 32,768)",
        "Tool calls": "hermes",
        "Draft head": "none",
        "Images": "no",
        "On request": f"{models[1]} (chat)",
    }


def test_hosts_takes_one_model():
    assert "serves one model" in failure("a", "b", "--hosts", "127.0.0.1,127.0.0.1")
