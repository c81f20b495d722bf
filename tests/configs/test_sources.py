import argparse

import pytest

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.lineup import lineup
from mlx_fill.configs.settings import Settings
from mlx_fill.configs.sources import gather, unknown_variables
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
    with pytest.raises(UserError, match='--fill: must be "off", "strict" or "all"'):
        settings("--fill", "most")
    monkeypatch.setenv("MLX_FILL_KV_BITS", "5")
    with pytest.raises(UserError, match="MLX_FILL_KV_BITS"):
        settings()


def offers(tmp_path, content, *argv):
    (tmp_path / "c.toml").write_text(content)
    return lineup(settings(*argv, "--config", tmp_path / "c.toml"), "fallback")


def test_models_come_in_the_order_of_the_command_and_then_the_file(tmp_path):
    def names(content, *argv):
        return [offer.name for offer in offers(tmp_path, content, *argv)]

    assert names("") == ["fallback"]
    assert names('model = ["a", "b"]') == ["a", "b"]
    assert names('model = ["a", "b"]', "c") == ["c"]
    assert names('[models.x]\n[models.y]\nmodel = "org/y"', "org/y", "z", "z") == ["y", "z", "x"]
    assert names('[models.tuned]\nmodel = "base"\nadapter-path = "a"', "base") == ["base", "tuned"]


def test_table_beats_the_servers_settings_and_a_template_is_for_the_first_model(tmp_path):
    content = '[models.b]\nmax-batch = 2\npin = true\naliases = ["c"]'
    first, second = offers(tmp_path, content, "a", "--max-batch", 3, "--top-k", 4, "--format", "glm")
    assert (first.settings.max_batch, first.settings.format, first.pinned) == (3, "glm", False)
    assert (second.settings.max_batch, second.settings.format, second.settings.top_k) == (2, None, 4)
    assert (second.pinned, second.aliases) == (True, ("c",))


def test_model_answers_to_its_id_unless_an_adapter_or_an_earlier_table_differs(tmp_path):
    content = (
        '[models.tuned]\nmodel = "m"\nadapter_path = "x"\n[models.a]\nmodel = "m"\n[models.b]\nmodel = "m"'
    )
    assert [offer.aliases for offer in offers(tmp_path, content)] == [(), ("m",), ()]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[models.a]\nport = 1", "models.a.port: unknown setting"),
        ("[models.Qwen3.5]\npin = true", "needs quotes"),
        ('models = ["a", "b"]', "c.toml: models"),
        ("model = [1, 2]", "c.toml: model"),
        ('[models.a]\n[models.b]\naliases = ["a"]', "'a' names both a and b"),
        ("chat_template_kwargs = '{no}'", "chat_template_kwargs: it is not JSON"),
    ],
)
def test_a_mistake_about_models_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        offers(tmp_path, content)


def test_unknown_variable_gets_a_warning_with_the_nearest_setting(monkeypatch):
    for name in ("MLX_FILL_MAXBATCH", "MLX_FILL_PORT", "MLX_FILL_CONFIG"):
        monkeypatch.setenv(name, "1")
    [warning] = unknown_variables(Settings)
    assert "MLX_FILL_MAXBATCH is not a setting" in warning and "Is it MLX_FILL_MAX_BATCH?" in warning
