import re
from importlib import metadata

import pytest
from huggingface_hub import constants

from mlx_fill.server.cli import main
from mlx_fill.server.engine.model import loading
from tests.support.encoders import write_json

CHAT = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
SPEECH = {"architectures": ["WhisperForConditionalGeneration"], "is_encoder_decoder": True}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(loading, "device_bytes", lambda: 10_000_000)
    return tmp_path


def save(folder, config, megabytes, weights="model.safetensors", config_name="config.json"):
    write_json(folder / config_name, config)
    with (folder / weights).open("wb") as file:
        file.truncate(megabytes * 10**6)


def cached(home, name):
    repo = home / "hub" / f"models--org--{name}"
    (repo / "refs").mkdir(parents=True)
    (repo / "refs/main").write_text("0a")
    return repo / "snapshots/0a"


def test_each_model_is_listed_with_its_kind_size_and_fit(home, capsys):
    save(cached(home, "small"), CHAT, 2)
    save(cached(home, "large"), CHAT, 11)
    save(cached(home, "half"), CHAT, 1, "model-00001-of-00002.safetensors")
    save(cached(home, "vectors"), {"model_type": "bert"}, 1)
    save(cached(home, "speech"), SPEECH, 1)
    save(cached(home, "broken"), "{", 1)
    save(cached(home, "lora"), {}, 1, "adapters.safetensors", "adapter_config.json")
    save(home / ".lmstudio/models/org/gguf", {}, 3, "q4.gguf")
    write_json(home / ".lmstudio/settings.json", {"downloadsFolder": str(home / "My Models")})
    save(home / "My Models/org/snug", CHAT, 9)
    main(["models"])
    assert [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()[1:-2]] == [
        [f"{home}/.lmstudio/models/org/gguf", "-", "3 MB", "- (GGUF: get an MLX conversion)"],
        [f"'{home}/My Models/org/snug'", "chat", "9 MB", "barely"],
        ["org/broken", "-", "-", "- (no readable config.json)"],
        ["org/half", "chat", "1 MB", "- (weights are missing)"],
        ["org/large", "chat", "11 MB", "no"],
        ["org/lora", "adapter", "1 MB", "- (needs its base model)"],
        ["org/small", "chat", "2 MB", "yes"],
        ["org/speech", "-", "1 MB", "- (not a chat, embedding or rerank model)"],
        ["org/vectors", "embedding", "1 MB", "yes"],
    ]


def test_a_machine_without_models_is_told_how_to_get_one(home, capsys):
    main(["models"])
    assert "mlx-fill serve" in capsys.readouterr().out


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"mlx-fill {metadata.version('mlx-fill')}\n"
