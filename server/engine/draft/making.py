"""Makes the drafter for whatever was loaded beside the model."""

import mlx.nn as nn

from mlx_fill.configs.errors import UserError
from mlx_fill.server.engine.draft.small_model import SmallModel
from mlx_fill.server.engine.model import loading
from mlx_fill.server.engine.model.model import Model
from mlx_fill.server.engine.step.drafter import Drafter

DraftWeights = nn.Module

_PADDING_TOKENS = 512  # Models with one tokenizer pad their logits differently.


def make_drafter(model: Model, module: nn.Module | None, step_seconds: float) -> Drafter | None:
    if module is None:
        return None
    if not model.undoes:
        raise UserError("--draft-model is of no use: this architecture cannot undo wrong guesses.")
    small = Model(module)
    if not small.undoes:
        raise UserError("--draft-model is of no use: its architecture cannot undo wrong guesses.")
    if abs(small.width - model.width) > _PADDING_TOKENS:
        raise UserError(f"The draft model has {small.width} tokens and the model has {model.width}.")
    return SmallModel(small, step_seconds, loading.time_passes(small, (1,))[0])
