"""Applies an adapter that `mlx_lm.lora` trained."""

from pathlib import Path

import mlx.nn as nn

from mlx_fill.configs.errors import UserError


def apply_adapter(module: nn.Module, folder: Path) -> None:
    """It stays beside the weights. Fused into quantised ones, much of it would be rounded away."""
    from mlx_lm.tuner.utils import load_adapters  # It imports the trainer, which would slow every start.

    try:
        load_adapters(module, str(folder))
    except (OSError, ValueError, RuntimeError, TypeError, KeyError, AttributeError) as error:
        cause = " ".join(line.strip() for line in str(error).splitlines()[:2])
        raise UserError(f"Cannot apply the adapter in {folder} to this model: {cause}") from error
    module.eval()  # The new layers start in training mode, with dropout.
