"""One file for each family of models that see."""

from mlx_fill.server.engine.vision.families.gemma3 import Gemma3
from mlx_fill.server.engine.vision.families.gemma4 import Gemma4, Gemma4Unified
from mlx_fill.server.engine.vision.families.idefics import Idefics
from mlx_fill.server.engine.vision.families.mistral import Mistral
from mlx_fill.server.engine.vision.families.qwen import Qwen
from mlx_fill.server.engine.vision.family import Family

# By `model_type` in config.json.
FAMILIES: dict[str, type[Family]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "idefics3": Idefics,
    "mistral3": Mistral,
    "qwen3_5": Qwen,
    "qwen3_5_moe": Qwen,
    "smolvlm": Idefics,
}
