"""The functions of mlx-lm that are used as they are, or nearly."""

from pathlib import Path
from typing import Any

from mlx_lm import utils
from mlx_lm.sample_utils import apply_min_p, apply_top_p
from mlx_lm.utils import load_config, sharded_load

from mlx_fill.server.engine.stock import smolvlm

__all__ = ["apply_min_p", "apply_top_p", "load_config", "load_model", "sharded_load"]


def load_model(folder: Path, **options: Any) -> Any:
    """The text model, and its config."""
    if load_config(folder).get("model_type") in smolvlm.MODEL_TYPES:
        options["get_model_classes"] = lambda config: (smolvlm.SmolVlmText, smolvlm.SmolVlmArgs)
    return utils.load_model(folder, **options)
