"""From settings to a running backend. Importing this module imports MLX."""

import logging

from mlx_fill.configs.settings import Settings
from mlx_fill.server.backend import ModelBackend
from mlx_fill.server.engine import loading
from mlx_fill.server.engine.thread import Engine, Weights
from mlx_fill.server.prompt.card import ModelCard, locate

logger = logging.getLogger(__name__)

GPU_MODEL = "mlx-community/Qwen3.5-4B-MLX-4bit"
CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def start(settings: Settings) -> ModelBackend:
    name, code = settings.model or (CPU_MODEL if loading.on_cpu() else GPU_MODEL), settings.trust_remote_code
    # The small files come first, so that a missing template shows before gigabytes are fetched.
    card = ModelCard.read(name, locate(name, weights=False, code=code), settings)
    if not card.detection.reads_calls:
        logger.warning("Requests with tools will be refused: %s. See --format.", card.detection.reason)
    folder = locate(name, weights=True, code=code)
    draft_folder = locate(settings.draft_model, weights=True, code=code) if settings.draft_model else None

    def load() -> Weights:
        module = loading.load_module(folder, code)
        draft = loading.load_module(draft_folder, code) if draft_folder else None
        return Weights(module, loading.fingerprint(folder, module, settings.kv_bits), draft)

    logger.info("Loading %s (tool calls: %s)", name, card.detection.format.name)
    return ModelBackend(card, Engine(load, settings), settings.fill)
