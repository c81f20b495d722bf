import argparse

import pytest

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.settings import Settings
from mlx_fill.configs.sources import gather
from mlx_fill.server.cli import serve


def settings(*argv):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    return gather(Settings, parser.parse_args(list(map(str, argv))))


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    (tmp_path / "c.toml").write_bytes(b'\xef\xbb\xbfport = 1\r\nmax-batch = 2\r\nfill = "off"\r\n')
    monkeypatch.setenv("MLX_FILL_PORT", "3")
    monkeypatch.setenv("MLX_FILL_MAX_BATCH", "4")
    found = settings("model", "--config", tmp_path / "c.toml", "--port", 5)
    assert (found.model, found.port, found.max_batch, found.fill) == ("model", 5, 4, "off")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"prot = 1", "prot: unknown setting"),
        (b'port = "high"', "c.toml: port"),
        (b"port = ", "not valid TOML"),
        ("port = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, content, message):
    (tmp_path / "c.toml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        settings("--config", tmp_path / "c.toml")


def test_a_mistake_names_its_flag_or_variable(monkeypatch):
    with pytest.raises(UserError, match="--fill: Input should be 'off', 'strict' or 'all'"):
        settings("--fill", "most")
    monkeypatch.setenv("MLX_FILL_KV_BITS", "5")
    with pytest.raises(UserError, match="MLX_FILL_KV_BITS"):
        settings()
