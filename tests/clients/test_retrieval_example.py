import runpy
from pathlib import Path

from mlx_fill.configs.files import read_toml
from mlx_fill.configs.settings import Settings
from tests.server.api.support import call
from tests.support.encoders import write_encoder
from tests.support.serving import models_server, scripted_backend

FOLDER = Path(__file__).parents[2] / "docs/examples/retrieval"


def script(prompt):
    return call("get_note", topic="door") if "get_note" in prompt and '"door"' not in prompt else "Found."


def test_example_indexes_retrieves_reranks_and_answers(tmp_path, monkeypatch, capsys):
    named = Settings.model_validate(read_toml(FOLDER / "models.toml")).models
    folders = {"embedder": "bert", "reranker": "bert-reranker"}
    assert named.keys() == {"main", "small", *folders}
    tables = {name: {"model": str(write_encoder(tmp_path, tiny))} for name, tiny in folders.items()}
    with models_server(models=tables) as served, scripted_backend(script) as backend:
        monkeypatch.setattr(served.registry, "chat", lambda _: backend)
        monkeypatch.setenv("MLX_FILL_URL", served.url)
        notes = runpy.run_path(str(FOLDER / "answer_from_notes.py"))["NOTES"]
    called, *answers = capsys.readouterr().out.splitlines()
    assert called.removeprefix("[get_note: door] ") in notes
    assert answers == ["Found.", "Reworded: Found."]
