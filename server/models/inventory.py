"""Finds the models on this machine: in the Hugging Face cache, and in LM Studio's folder."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import scan_cache_dir
from huggingface_hub.errors import CacheNotFound

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.files import read_json, read_text
from mlx_fill.server.engine.model.loading import estimate_weight_bytes
from mlx_fill.server.models.hub import has_every_shard
from mlx_fill.server.models.kinds import Kind, is_classifier, kind_of, label_count

_GENERATING = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


@dataclass(frozen=True, slots=True)
class LocalModel:
    name: str  # As `mlx-fill serve` takes it.
    kind: Kind | None
    weight_bytes: int  # Once loaded. 0 if that is not known.
    obstacle: str = ""  # Why it cannot be served as it is.


def local_models() -> list[LocalModel]:
    found = [_describe(name, folder) for name, folder in (*_in_hub_cache(), *_in_lm_studio())]
    return sorted(filter(None, found), key=lambda model: model.name.lower())


def _in_hub_cache() -> Iterator[tuple[str, Path]]:
    with suppress(CacheNotFound):
        for repo in scan_cache_dir().repos:
            if repo.repo_type != "model":
                continue
            if main := repo.refs.get("main"):
                yield repo.repo_id, main.snapshot_path
            else:  # Its id would name a revision that is not here.
                yield from ((str(copy.snapshot_path), copy.snapshot_path) for copy in repo.revisions)


def _in_lm_studio() -> Iterator[tuple[str, Path]]:
    """It has a model in `PUBLISHER/NAME`. Both its home and its folder of models can be moved."""
    homes = {Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"}
    with suppress(UserError):
        homes.add(Path(read_text(Path.home() / ".lmstudio-home-pointer").strip()))
    roots = {home / "models" for home in homes}
    for home in homes:
        with suppress(UserError, KeyError, TypeError):
            roots.add(Path(read_json(home / "settings.json")["downloadsFolder"]).expanduser())
    for root in {root.resolve() for root in roots}:
        yield from ((str(folder), folder) for folder in root.glob("*/*/"))


def _describe(name: str, folder: Path) -> LocalModel | None:
    gguf_files = [path for path in folder.rglob("*.gguf") if path.is_file()]
    if gguf_files and not any(folder.glob("*.safetensors")):
        size = sum(path.stat().st_size for path in gguf_files)
        return LocalModel(name, None, size, "GGUF: get an MLX conversion")
    if not any(folder.glob("*config.json")):
        return None
    try:
        kind = kind_of(folder)
        size = estimate_weight_bytes(folder, is_encoder=kind in (Kind.EMBEDDING, Kind.RERANK))
    except UserError:
        return LocalModel(name, None, 0, "no readable config.json")
    if kind is Kind.ADAPTER:
        return LocalModel(name, kind, size, "needs its base model")
    if not _does_the_job(kind, read_json(folder / "config.json")):
        return LocalModel(name, None, size, "not a chat, embedding or rerank model")
    return LocalModel(name, kind, size, "" if has_every_shard(folder) else "weights are missing")


def _does_the_job(kind: Kind, config: dict[str, Any]) -> bool:
    """A cache also holds models of speech, pictures and sentiment."""
    if kind is Kind.CHAT:
        names = config.get("architectures")
        generates = (
            any(str(name).endswith(_GENERATING) for name in names) if names else "vocab_size" in config
        )
        return generates and not config.get("is_encoder_decoder")
    return not is_classifier(config) or label_count(config) == 1
