"""Reads what an embedding model's own files say of its pooling, normalisation, prompts and length."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_fill.configs.files import read_json, read_text
from mlx_fill.server.engine.encoders.readouts import Pooled
from mlx_fill.server.models.kinds import own_name

logger = logging.getLogger(__name__)

MOST_TOKENS = 8192  # A text is read in one pass, which cannot be cancelled or shared with another request.

_STEPS = re.compile(r"Transformer Pooling( Dense)*( Normalize)?")
_USUAL_STEPS = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "")]
# Models that are read at their first token, for conversions that have lost their pooling file.
_FIRST_TOKEN_NAMES = re.compile(r"bge-|mxbai-embed|arctic-embed|gte-modernbert|granite-embed", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Recipe:
    readout: Pooled
    normalises: bool
    lower_case: bool
    prompts: Mapping[str, str]
    default_prompt: str


def read_recipe(folder: Path, config: dict[str, Any]) -> Recipe:
    """Raises `ValueError` for a model whose vectors would not be those of sentence-transformers."""
    steps = _steps(folder)
    names = [name for name, _ in steps]
    if not _STEPS.fullmatch(" ".join(names)):
        raise ValueError(
            f"its modules are {', '.join(names)}; those served are Transformer, Pooling, Dense and Normalize"
        )
    pooling_file = folder / steps[1][1] / "config.json"
    pooling = _optional(pooling_file) or _guess_pooling(folder, config, pooling_file)
    saved = _optional(folder / "config_sentence_transformers.json")
    prompts = {name: prompt or "" for name, prompt in (saved.get("prompts") or {}).items()}
    if not pooling.pop("include_prompt", True) and any(prompts.values()):
        raise ValueError("it leaves its prompts out of pooling (include_prompt), which is not supported")
    return Recipe(
        Pooled(pooling, tuple(folder / path for name, path in steps if name == "Dense")),
        normalises="Normalize" in names,
        lower_case=bool(_optional(folder / "sentence_bert_config.json").get("do_lower_case")),
        prompts=prompts,
        default_prompt=prompts.get(saved.get("default_prompt_name"), ""),
    )


def read_max_tokens(folder: Path, config: dict[str, Any], tokenizer_limit: int) -> int:
    trained = _optional(folder / "sentence_bert_config.json").get("max_seq_length") or tokenizer_limit
    positions = config.get("max_position_embeddings") or MOST_TOKENS
    if "roberta" in config.get("model_type", ""):  # Its positions begin after the padding token's id.
        positions -= config.get("pad_token_id", 1) + 1
    return int(min(trained, positions, MOST_TOKENS))


def _steps(folder: Path) -> list[tuple[str, str]]:
    """Each module's class and folder."""
    if not (path := folder / "modules.json").is_file():
        return _USUAL_STEPS
    return [(module["type"].rpartition(".")[2], module["path"]) for module in json.loads(read_text(path))]


def _guess_pooling(folder: Path, config: dict[str, Any], missing: Path) -> dict[str, Any]:
    by_name = "cls" if _FIRST_TOKEN_NAMES.search(own_name(folder)) else "mean"
    mode = "lasttoken" if config.get("model_type") == "qwen3" else by_name
    logger.warning(
        "%s is missing, so %r pooling is assumed. To be sure, copy that file from the original model.",
        missing,
        mode,
    )
    return {"pooling_mode": mode}


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
