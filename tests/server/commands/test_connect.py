import json
import subprocess
import tomllib

import pytest
from anthropic import Anthropic
from openai import OpenAI

from mlx_fill.server.cli import main

ODD_URL = "http://studio.example:1/a'b\"$(c) d"


@pytest.fixture
def connect(capsys, monkeypatch):
    monkeypatch.delenv("MLX_FILL_API_KEY", raising=False)

    def run(*arguments):
        main(["connect", *arguments])
        return capsys.readouterr().out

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
    config = json.loads(connect("opencode", "--url", f"{ODD_URL}/v1/").partition("\n")[2])
    provider, model = config["model"].split("/")
    assert config["provider"][provider]["options"] == {"baseURL": f"{ODD_URL}/v1"}
    assert model in config["provider"][provider]["models"]


def test_claude_code_settings_survive_the_shell(connect):
    assert exported(connect("claude-code", "--url", f"{ODD_URL}/v1"))["ANTHROPIC_BASE_URL"] == ODD_URL


@pytest.mark.parametrize("url", ["localhost:8080", "http://", "http://[", "http://a\nb"])
def test_bad_url_gets_one_line(connect, url):
    with pytest.raises(SystemExit, match="--url"):
        connect("codex", "--url", url)
