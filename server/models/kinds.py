"""Tells what a model's folder holds, from its small files. Imports no MLX."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Any

from mlx_fill.configs.files import read_json

# Architectures that cannot generate text. BERT's relatives are known by their names.
_ENCODER_TYPES = re.compile(r"bert|mpnet|electra|embedding")
# Qwen3's embedders and rerankers have a chat model's config and template, and most conversions to MLX drop
# sentence-transformers' files. Only the name is left to tell them by.
_TOLD_BY_NAME = "qwen3"
_EMBEDDING_NAME = re.compile(r"embed(?!ded)", re.IGNORECASE)
_RERANK_NAME = re.compile(r"rerank", re.IGNORECASE)


class Kind(StrEnum):
    CHAT = "chat"
    EMBEDDING = "embedding"
    RERANK = "rerank"
    ADAPTER = "adapter"  # LoRA weights, which need a base model.


def kind_of(folder: Path) -> Kind:
    """What shows no other sign is a chat model. Raises `UserError` if `config.json` cannot be read."""
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
        return Kind.ADAPTER
    config = read_json(folder / "config.json")
    model_type = str(config.get("model_type", ""))
    name = own_name(folder) if model_type == _TOLD_BY_NAME else ""
    if _scores_pairs(folder, config):
        return Kind.RERANK
    if (folder / "modules.json").is_file() or (folder / "1_Pooling").is_dir():
        return Kind.EMBEDDING
    if _RERANK_NAME.search(name):
        return Kind.RERANK
    # Gemma 4's chat models have the value "vision" here.
    sees_ahead = config.get("use_bidirectional_attention") is True
    if sees_ahead or _ENCODER_TYPES.search(model_type) or _EMBEDDING_NAME.search(name):
        return Kind.EMBEDDING
    return Kind.CHAT


def is_classifier(config: dict[str, Any]) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in config.get("architectures") or ())


def label_count(config: dict[str, Any]) -> int:
    return len(config.get("id2label") or ()) or int(config.get("num_labels", 1))


def _scores_pairs(folder: Path, config: dict[str, Any]) -> bool:
    saved = folder / "config_sentence_transformers.json"
    return is_classifier(config) or (saved.is_file() and read_json(saved).get("model_type") == "CrossEncoder")


def own_name(folder: Path) -> str:
    """Without the publisher. The hub cache has a model in `models--PUBLISHER--NAME/snapshots/HASH`."""
    folder = folder.absolute()
    if folder.parent.name == "snapshots":
        return folder.parent.parent.name.rpartition("--")[2]
    return folder.name
