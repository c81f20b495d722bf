"""Finds a draft head in a folder, and loads it for a model."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from pydantic import ValidationError

from mlx_fill.configs.complaints import complaint
from mlx_fill.configs.errors import UserError
from mlx_fill.configs.files import read_json
from mlx_fill.server.engine.heads import distilled
from mlx_fill.server.engine.heads.assistant import assistant_head
from mlx_fill.server.engine.heads.head import Head
from mlx_fill.server.engine.heads.mtp import Tensors, deepseek_head, qwen_head
from mlx_fill.server.engine.heads.target import Target
from mlx_fill.server.engine.stock.head_layers import DEEPSEEK_LAYOUT, quantise_like

_SUBFOLDERS = ("head", "mtp")  # Of a model's folder. One that the user trained comes first.
_SIDECARS = ("mtp.safetensors", "model-mtp.safetensors")
_QWEN, _GEMMA = "qwen3_5", "gemma4_text"
# A published head's `model_type`, and the architectures that it goes with.
_PUBLISHED = {
    "qwen3_5_mtp": (_QWEN,),
    "glm4_moe_lite_mtp": ("glm4_moe_lite",),
    "gemma4_assistant": (_GEMMA,),
    "gemma4_unified_assistant": (_GEMMA,),
}
_FULL_PRECISION = "e_score_correction_bias"  # Rounding it would send tokens to other experts.


class _MisfitError(Exception):
    """Says how a head and a model differ."""


def is_head(folder: Path) -> bool:
    """Whether this is a head's own folder, and not a model's."""
    kind = str(_config(folder).get("model_type"))
    return kind == distilled.MODEL_TYPE or kind.endswith(("_mtp", "_assistant"))


def load_head(module: nn.Module, folder: Path) -> Head | None:
    """The head in a model's folder or in its own, or None. Raises `UserError` if it cannot be used."""
    try:
        found = _in_own_folder(module, folder) if is_head(folder) else _in_model_folder(module, folder)
        return None if found is None else _filled(*found)
    except _MisfitError as error:
        raise UserError(f"The draft head in {folder} does not fit this model: {error}.") from None
    except ValidationError as error:
        place, rule = complaint(error)
        raise UserError(f"Cannot load the draft head in {folder}: {place}: {rule}.") from None
    except (OSError, ValueError, RuntimeError, TypeError, KeyError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot load the draft head in {folder}: {cause}") from error


def _in_own_folder(module: nn.Module, folder: Path) -> tuple[Head, Tensors]:
    target, config = Target.of(module), _config(folder)
    kind, tensors = config["model_type"], _read(folder.glob("*.safetensors"))
    if not tensors:
        raise ValueError("it has no safetensors file.")
    if kind == distilled.MODEL_TYPE:
        if (version := config.get("format_version")) != distilled.FORMAT_VERSION:
            raise ValueError(f"its format is version {version}, which this release cannot read.")
        return distilled.DistilledHead(target, distilled.DistilledConfig.model_validate(config)), tensors
    if kind not in _PUBLISHED:
        raise ValueError(f"heads of the type {kind} are not supported.")
    if target.architecture not in _PUBLISHED[kind]:
        raise _MisfitError(f"it is a {kind}, and the model is a {target.architecture}")
    if target.architecture == _GEMMA:
        return assistant_head(target, config, tensors)
    return _mtp_head(target, _embedded(target, tensors) or _without_prefix(tensors))


def _in_model_folder(module: nn.Module, folder: Path) -> tuple[Head, Tensors] | None:
    for name in _SUBFOLDERS:
        if is_head(folder / name):
            return _in_own_folder(module, folder / name)
    try:
        target = Target.of(module)
    except UserError:
        return None
    if target.architecture not in (_QWEN, *DEEPSEEK_LAYOUT):
        return None
    sidecars = [folder / name for name in _SIDECARS if (folder / name).is_file()]
    if tensors := _read(sidecars[:1] or folder.glob("mtp/*.safetensors")):
        return _mtp_head(target, _embedded(target, tensors) or _without_prefix(tensors))
    tensors = _embedded(target, _read(folder.glob("model*.safetensors")))
    return _mtp_head(target, tensors) if tensors else None


def _mtp_head(target: Target, tensors: Tensors) -> tuple[Head, Tensors]:
    return (qwen_head if target.architecture == _QWEN else deepseek_head)(target, tensors)


def _embedded(target: Target, tensors: Tensors) -> Tensors:
    """Those that are named as a head's are in a model's checkpoint, without that prefix."""
    layers = target.text_model.args.num_hidden_layers
    prefix = re.compile(r"(.*\.)?mtp\." if target.architecture == _QWEN else rf"model\.layers\.{layers}\.")
    return {name[found.end() :]: t for name, t in tensors.items() if (found := prefix.match(name))}


def _without_prefix(tensors: Tensors) -> Tensors:
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}


def _filled(head: Head, weights: Tensors) -> Head:
    quantise_like(head, weights)
    wanted = dict(tree_flatten(head.parameters()))
    for name, blank in wanted.items():
        if name not in weights:
            raise _MisfitError(f"it has no {name}")
        if weights[name].shape != blank.shape:
            raise _MisfitError(f"its {name} is {weights[name].shape}, and the model needs {blank.shape}")
    if unknown := weights.keys() - wanted.keys():
        raise _MisfitError(f"the model has no place for its {min(unknown)}")
    dtype = head.target.dtype
    head.load_weights(
        [
            (
                name,
                t.astype(dtype) if mx.issubdtype(t.dtype, mx.floating) and _FULL_PRECISION not in name else t,
            )
            for name, t in weights.items()
        ]
    )
    if isinstance(head, distilled.DistilledHead):
        if not head.is_for_target():
            raise _MisfitError(f"it was trained on {head.config.model}")
        head.use_tokens(head.tokens)
    head.eval()
    mx.eval(head.parameters())
    return head


def _config(folder: Path) -> dict[str, Any]:
    return read_json(folder / "config.json") if (folder / "config.json").is_file() else {}


def _read(paths: Iterable[Path]) -> Tensors:
    """Reads only the files' headers; a tensor is read when it is first used."""
    tensors: Tensors = {}
    for path in sorted(paths):
        tensors |= mx.load(str(path))  # type: ignore[arg-type]
    return tensors
