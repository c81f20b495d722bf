"""Every reach into mlx-vlm's encoders: how each family is loaded, and how it gives its tokens' states."""

import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_vlm.embedding_loader import EMBEDDING_MODEL_REMAPPING
from mlx_vlm.encoder_loader import load_encoder_model
from mlx_vlm.models.pooling import pool_by_config

from mlx_fill.configs.files import read_json
from mlx_fill.server.engine.encoders.readouts import Classified, Judged, Pooled, Readout

_BERTS = ("bert", "modernbert", "roberta", "xlm-roberta")
_MODEL_TYPES = {Pooled: (*_BERTS, "gemma3_text", "qwen3"), Classified: _BERTS, Judged: ("qwen3",)}
_PACKAGES = EMBEDDING_MODEL_REMAPPING | {"roberta": "xlm_roberta"}
_GEMMA = _PACKAGES["gemma3_text"]


def load_family(folder: Path, readout: Readout) -> nn.Module:
    """Reads no weights yet. Raises `ValueError` for an architecture that is not served."""
    config = read_json(folder / "config.json")
    model_type, served = config.get("model_type"), _MODEL_TYPES[type(readout)]
    if model_type not in served:
        raise ValueError(f"its type is {model_type!r}, and the types served are {', '.join(served)}")
    if not any(folder.glob("*.safetensors")):
        raise ValueError("it has no weights in the safetensors format")
    with tempfile.TemporaryDirectory() as name:
        # The loader takes in the weights of every subfolder, and only Gemma's class has a place for them.
        for path in folder.absolute().iterdir():
            if path.is_file() or model_type == "gemma3_text":
                Path(name, path.name).symlink_to(path)
        module = load_encoder_model(
            Path(name),
            model_remapping={} if isinstance(readout, Judged) else _PACKAGES,
            model_class_name="SequenceClassificationModel" if isinstance(readout, Classified) else "Model",
            config=config | _rope_bases(config),
            lazy=True,
        )
    if model_type == "modernbert":  # mlx-vlm approximates GELU here, and the model was trained on the exact.
        for layer in module.modules():
            if "act" in layer:
                layer.act = nn.GELU()
    return module


def _rope_bases(config: dict[str, Any]) -> dict[str, float]:
    """transformers 5 saves them under `rope_parameters`, where mlx-vlm does not look."""
    parameters = config.get("rope_parameters") or {}
    full = parameters.get("full_attention", parameters).get("rope_theta")
    local = parameters.get("sliding_attention", {}).get("rope_theta")
    bases = dict.fromkeys(("rope_theta", "global_rope_theta", "rope_global_base_freq"), full)
    bases |= dict.fromkeys(("local_rope_theta", "rope_local_base_freq"), local)
    return {name: base for name, base in bases.items() if base}


def own_dense_layers(module: nn.Module) -> list[nn.Module]:
    return list(module.dense) if module.model_type == _GEMMA else []


def pooled_states(module: nn.Module, ids: mx.array, mask: mx.array, readout: Pooled) -> mx.array:
    if module.model_type == _GEMMA:
        states = _gemma_states(module.model, ids, mask)
    elif module.model_type == _PACKAGES["qwen3"]:
        states = module.model(ids)  # A causal model never sees the padding, and so needs no mask in memory.
    else:
        states = module(ids, attention_mask=mask).last_hidden_state
    pooled: mx.array = pool_by_config(states.astype(mx.float32), mask, readout.pooling)
    return pooled


def _gemma_states(model: nn.Module, ids: mx.array, mask: mx.array) -> Any:
    """mlx-vlm's own pass leaves out the sliding window, which changes the vector of any longer text."""
    positions = mx.arange(ids.shape[1])
    distance = mx.abs(positions[:, None] - positions)
    # Padding sees itself, because a row that sees nothing may come out as NaN.
    whole = mask.astype(mx.bool_)[:, None, None, :] | (distance == 0)
    window = whole & (distance <= model.window_size // 2)
    states = model.embed_tokens(ids) * model.config.hidden_size**0.5
    for layer in model.layers:
        states = layer(states, window if layer.self_attn.is_sliding else whole)
    return model.norm(states)


def log_odds(module: nn.Module, ids: mx.array, mask: mx.array, readout: Judged) -> mx.array:
    language = module.language_model
    last = language.model(ids)[mx.arange(ids.shape[0]), mask.sum(axis=1) - 1]
    head = language.lm_head if "lm_head" in language else language.model.embed_tokens.as_linear
    logits: mx.array = head(last).astype(mx.float32)
    return (logits[:, readout.yes_token] - logits[:, readout.no_token])[:, None]
