import json

import pytest

from mlx_fill.configs.errors import UserError
from mlx_fill.server.models.kinds import Kind, kind_of

QWEN = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
CROSS_ENCODER = {"modules.json": [], "config_sentence_transformers.json": {"model_type": "CrossEncoder"}}


@pytest.mark.parametrize(
    ("path", "config", "files", "kind"),
    [
        ("Qwen3-4B", QWEN, {}, Kind.CHAT),
        ("embeddings/Qwen3-4B", QWEN, {}, Kind.CHAT),
        ("Qwen3-Embedded-C", QWEN, {}, Kind.CHAT),
        ("models--rerankers--Qwen3-4B/snapshots/0a", QWEN, {}, Kind.CHAT),
        ("rerank-helper", {"model_type": "llama"}, {}, Kind.CHAT),
        ("fused", QWEN, {"adapter_config.json": {}}, Kind.CHAT),
        ("m", {"model_type": "gemma4_text", "use_bidirectional_attention": "vision"}, {}, Kind.CHAT),
        ("m", {"model_type": "gemma3_text", "use_bidirectional_attention": True}, {}, Kind.EMBEDDING),
        ("m", QWEN, {"modules.json": []}, Kind.EMBEDDING),
        ("models--mlx-community--Qwen3-Embedding-4B-8bit/snapshots/0a", QWEN, {}, Kind.EMBEDDING),
        ("m", {"model_type": "xlm-roberta"}, {}, Kind.EMBEDDING),
        ("Qwen3-Reranker-0.6B-4bit", QWEN, {}, Kind.RERANK),
        ("m", QWEN, CROSS_ENCODER, Kind.RERANK),
        ("m", {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}, {}, Kind.RERANK),
        ("m", None, {"adapter_config.json": {}}, Kind.ADAPTER),
    ],
)
def test_a_folders_kind_comes_from_its_files(tmp_path, path, config, files, kind):
    folder = tmp_path / path
    folder.mkdir(parents=True)
    for name, content in (files | ({"config.json": config} if config else {})).items():
        (folder / name).write_text(json.dumps(content))
    assert kind_of(folder) is kind


def test_a_broken_config_is_named(tmp_path):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(UserError, match=r"config\.json"):
        kind_of(tmp_path)
