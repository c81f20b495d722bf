import json
import socket
import subprocess
import tomllib

import pytest
import yaml
from anthropic import Anthropic
from openai import OpenAI

from mlx_fill.server.cli import connect as command
from mlx_fill.server.cli import main
from tests.support.cards import make_card
from tests.support.serving import scripted_server

ODD_URL = "http://studio.example:1/a'b\"$(c) d"
ODD = ("--context-tokens", "65536", "--url")  # Given the context, it does not ask the URL.
AGENTS = ("codex", "opencode", "claude-code", "aider", "continue", "zed")


@pytest.fixture(scope="module")
def small_server():
    with scripted_server("Hello.", make_card(context=888), api_key="sésame") as served:
        yield served.url


@pytest.fixture
def connect(capsys, monkeypatch):
    monkeypatch.delenv("MLX_FILL_API_KEY", raising=False)

    def run(*arguments):
        main(["connect", *arguments])
        printed, run.warnings = capsys.readouterr()
        return printed

    return run


def exported(script, **environment):
    shell = subprocess.run(
        ["/bin/sh", "-c", f"{script}\nenv"], env=environment, capture_output=True, text=True, check=True
    )
    return dict(line.split("=", 1) for line in shell.stdout.splitlines())


def test_python_settings_reach_a_server_with_a_key_that_is_never_printed(connect, serve, monkeypatch):
    monkeypatch.setenv("MLX_FILL_API_KEY", "sesame")
    script = connect("python", "--url", serve("Hello.", api_key="sesame").url)
    assert "sesame" not in script
    variables = exported(script, MLX_FILL_API_KEY="sesame")
    for sdk in (OpenAI, Anthropic):
        for name in (f"{sdk.__name__.upper()}_BASE_URL", f"{sdk.__name__.upper()}_API_KEY"):
            monkeypatch.setenv(name, variables[name])
        assert [model.id for model in sdk().models.list()] == ["scripted"]


def test_codex_settings_are_toml(connect):
    config = tomllib.loads(connect("codex", "--url", ODD_URL, "--context-tokens", "8192", "--with-key"))
    provider = config["model_providers"][config["model_provider"]]
    assert (provider["base_url"], provider["env_key"]) == (f"{ODD_URL}/v1", "MLX_FILL_API_KEY")
    assert config["model_context_window"] == 8192


def test_opencode_settings_are_json_after_one_comment(connect):
    config = json.loads(connect("opencode", *ODD, f"{ODD_URL}/v1/").partition("\n")[2])
    provider, model = config["model"].split("/")
    assert config["provider"][provider]["options"] == {"baseURL": f"{ODD_URL}/v1"}
    assert model in config["provider"][provider]["models"]


def test_claude_code_settings_survive_the_shell(connect):
    assert exported(connect("claude-code", *ODD, f"{ODD_URL}/v1"))["ANTHROPIC_BASE_URL"] == ODD_URL


def test_aider_settings_are_variables_and_a_comment_with_its_metadata(connect):
    script = connect("aider", *ODD, ODD_URL)
    variables, metadata = exported(script), json.loads(script.splitlines()[-1].removeprefix("#"))
    assert variables["OPENAI_API_BASE"] == f"{ODD_URL}/v1"
    assert metadata[variables["AIDER_MODEL"]]["max_input_tokens"] == 65536


def test_continue_settings_are_yaml(connect):
    (model,) = yaml.safe_load(connect("continue", *ODD, ODD_URL, "--with-key"))["models"]
    assert (model["apiBase"], model["apiKey"]) == (f"{ODD_URL}/v1", "${{ secrets.MLX_FILL_API_KEY }}")
    assert model["defaultCompletionOptions"]["contextLength"] == 65536


def test_zed_settings_are_json_after_one_comment(connect):
    config = json.loads(connect("zed", *ODD, ODD_URL).partition("\n")[2])
    chosen = config["agent"]["default_model"]
    provider = config["language_models"]["openai_compatible"][chosen["provider"]]
    (model,) = provider["available_models"]
    assert (provider["api_url"], model["name"], model["max_tokens"]) == (
        f"{ODD_URL}/v1",
        chosen["model"],
        65536,
    )


@pytest.mark.parametrize("agent", AGENTS)
def test_server_tells_its_context_and_a_small_one_is_warned_of(connect, small_server, monkeypatch, agent):
    monkeypatch.setenv("MLX_FILL_API_KEY", "sésame")
    settings = connect(agent, "--url", small_server)
    assert f"888 tokens is too small for {agent}" in connect.warnings
    assert "888" in settings.replace(small_server[:-3], "")
    assert "sésame" not in settings
    assert "65536" in connect(agent, "--url", small_server, "--context-tokens", "65536")
    assert not connect.warnings


def test_settings_are_printed_though_the_server_does_not_tell(connect, small_server, monkeypatch):
    def warning(url):
        assert "model_context_window" not in tomllib.loads(connect("codex", "--url", url))
        return connect.warnings

    assert "wants its key in $MLX_FILL_API_KEY" in warning(small_server)
    monkeypatch.setattr(command, "WAIT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "Timeout" in warning(f"http://127.0.0.1:{silent.getsockname()[1]}")


@pytest.mark.parametrize("url", ["localhost:8080", "http://", "http://[", "http://a\nb"])
def test_bad_url_gets_one_line(connect, url):
    with pytest.raises(SystemExit, match="--url"):
        connect("codex", "--url", url)
