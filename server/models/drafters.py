"""Chooses and fetches the head or small model that guesses for a served one."""

from collections.abc import Callable
from pathlib import Path

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.settings import Settings
from mlx_fill.server.engine.draft.making import DraftWeights, warn_of_no_head
from mlx_fill.server.engine.heads.finding import is_head, load_head
from mlx_fill.server.engine.model.loading import Module, load_module
from mlx_fill.server.models.hub import locate

# The default Mac model's conversion has dropped its head, which is published beside it.
_SEPARATE_HEADS = {"mlx-community/Qwen3.5-4B-MLX-4bit": "mlx-community/Qwen3.5-4B-MTP-4bit"}

LoadDrafter = Callable[[Module], DraftWeights | None]


def fetch_drafter(name: str, folder: Path, settings: Settings) -> LoadDrafter:
    """Gives the function that loads it for the loaded model, whose name and folder these are."""
    asked = settings.draft_model
    if asked and asked.lower() != "none":
        return _asked_for(asked, settings)
    if asked or settings.fill != "all" or settings.hosts:
        return lambda _: None
    if name in _SEPARATE_HEADS:
        try:
            folder = locate(_SEPARATE_HEADS[name], weights=True, code=False)
        except UserError as error:
            warn_of_no_head(error)

    def load_own_head(module: Module) -> DraftWeights | None:
        try:
            head = load_head(module, folder)
        except UserError as error:
            warn_of_no_head(error)
            return None
        return None if head is None else DraftWeights(head)

    return load_own_head


def _asked_for(name: str, settings: Settings) -> LoadDrafter:
    if settings.fill != "all":
        raise UserError(f"--draft-model makes guesses, which --fill {settings.fill} switches off.")
    folder = locate(name, weights=True, code=settings.trust_remote_code)
    if not is_head(folder):
        return lambda _: DraftWeights(load_module(folder, settings.trust_remote_code), name)
    if settings.hosts:
        raise UserError("A draft head needs the whole model on one machine, so it cannot go with --hosts.")
    return lambda module: DraftWeights(load_head(module, folder), name)
