"""Chooses and fetches the model that guesses for a served one."""

from collections.abc import Callable
from pathlib import Path

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.settings import Settings
from mlx_fill.server.engine.model import loading
from mlx_fill.server.engine.model.loading import Module
from mlx_fill.server.models.hub import locate


def fetch_drafter(name: str, folder: Path, settings: Settings) -> Callable[[Module], Module | None]:
    """Gives the function that loads it, beside the loaded model."""
    code = settings.trust_remote_code
    if not settings.draft_model:
        return lambda _: None
    if settings.fill != "all":
        raise UserError(f"--draft-model makes guesses, which --fill {settings.fill} switches off.")
    draft_folder = locate(settings.draft_model, weights=True, code=code)
    return lambda _: loading.load_module(draft_folder, code)
