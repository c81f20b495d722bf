"""Makes the drafter for whatever was loaded beside the model."""

import logging
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from mlx_fill.configs.errors import UserError
from mlx_fill.server.engine.draft.head_drafter import HeadDrafter
from mlx_fill.server.engine.draft.small_model import SmallModel
from mlx_fill.server.engine.heads.head import Head
from mlx_fill.server.engine.model.model import Model, Segment
from mlx_fill.server.engine.step.drafter import Drafter

logger = logging.getLogger(__name__)

_PADDING_TOKENS = 512  # Models with one tokenizer pad their logits differently.


@dataclass(frozen=True, slots=True)
class DraftWeights:
    module: nn.Module  # A head, or a small model.
    name: str = ""  # Empty for the model's own head, which nobody has asked for.


def make_drafter(model: Model, weights: DraftWeights | None) -> Drafter | None:
    if weights is None:
        return None
    try:
        return _made(model, weights)
    except UserError as error:
        if weights.name:
            raise UserError(f"--draft-model is of no use: {error}") from None
        warn_of_no_head(error)
        return None


def warn_of_no_head(cause: UserError) -> None:
    """Nobody has asked for a model's own head, so one that cannot be used does not stop the server."""
    logger.warning("Serving without the model's draft head: %s", cause)


def _made(model: Model, weights: DraftWeights) -> Drafter:
    if not model.undoes:
        raise UserError("this architecture cannot undo wrong guesses.")
    if isinstance(weights.module, Head):
        if model.forward([Segment(model.new_cache(), mx.array([0]), 1)])[0].hidden is None:
            raise UserError("this architecture does not show its hidden states.")
        return HeadDrafter(
            weights.module, f"the head {weights.name}" if weights.name else "the model's own head"
        )
    small = Model(weights.module)
    if not small.undoes:
        raise UserError("its architecture cannot undo wrong guesses.")
    if abs(small.width - model.width) > _PADDING_TOKENS:
        raise UserError(f"it has {small.width} tokens and the model has {model.width}.")
    return SmallModel(small)
