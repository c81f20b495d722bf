"""From settings to a running backend. Importing this module imports MLX."""

import gc
import logging
import sys

from mlx_fill.configs.settings import Settings
from mlx_fill.server.engine.cluster.ranks import Leader
from mlx_fill.server.engine.model import loading
from mlx_fill.server.engine.thread import Engine
from mlx_fill.server.models.card import ModelCard
from mlx_fill.server.models.hub import locate
from mlx_fill.server.models.served import ModelBackend
from mlx_fill.server.models.weights import fetch_weights

logger = logging.getLogger(__name__)

GPU_MODEL = "mlx-community/Qwen3.5-4B-MLX-4bit"
CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def default_model() -> str:
    return CPU_MODEL if loading.on_cpu() else GPU_MODEL


def start(settings: Settings, leader: Leader | None = None) -> ModelBackend:
    name, code = settings.model or default_model(), settings.trust_remote_code
    # The small files come first, so that a template's faults show before gigabytes are fetched.
    card = ModelCard.read(name, locate(name, weights=False, code=code), settings, needs_template=False)
    if not card.chats:
        logger.warning(
            "%s has no chat template, so only /v1/completions is served. See --chat-template.", name
        )
    elif card.fallback:
        logger.warning("%s See --chat-template.", card.fallback)
    if card.detection.derived:
        logger.info("No named format reads this template's tool calls, so their markers are derived from it.")
    if not card.detection.reads_calls:
        logger.warning("Requests with tools will be refused: %s. See --format.", card.detection.reason)
    load = fetch_weights(name, settings, leader)
    logger.info("Loading %s (tool calls: %s)", name, card.detection.format.name)
    # A full collection would walk the tokenizer and the libraries, and stall every stream. What is frozen is
    # never collected, so the model comes after this.
    gc.freeze()
    engine = Engine(load, settings)
    if leader:
        leader.watch(engine.abandon)
    backend = ModelBackend(card, engine, settings.fill)
    # A step takes the GIL back many times, and each time waits this long for a thread that is rendering.
    sys.setswitchinterval(0.0005)
    return backend
