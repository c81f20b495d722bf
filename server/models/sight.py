"""Whether a model can see, going by its files and by what is installed."""

from importlib.util import find_spec
from pathlib import Path

from safetensors import SafetensorError, safe_open

from mlx_fill.configs.files import read_json
from mlx_fill.server.engine.vision.families import FAMILIES
from mlx_fill.server.engine.vision.family import Family

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def find_sight(folder: Path, sharded: bool) -> Family | str:
    """The model's family, or else why it cannot see. That is empty if it was never made to."""
    config = read_json(folder / "config.json")
    if not config.get("vision_config"):
        return ""
    if not (family := FAMILIES.get(model_type := config.get("model_type", ""))):
        return f"vision is not supported for the model type {model_type!r}"
    if sharded:
        return "--hosts cannot carry images"
    if not any((folder / name).is_file() for name in _PROCESSOR_FILES):
        return f"this copy of it has no {_PROCESSOR_FILES[0]}"
    if not any(map(_has_tower, folder.glob("[!.]*.safetensors"))):
        return "this copy of it has no vision weights"
    if not (find_spec("mlx_vlm") and find_spec("PIL")):
        return "the extra is missing: install 'mlx-fill[vision]', or in a clone run `uv sync --extra vision`"
    return family(folder, config)


def _has_tower(file: Path) -> bool:
    """Converters for text models drop the tower's weights, but keep its config."""
    try:
        with safe_open(file, "numpy") as weights:
            return any("vision" in name or "visual" in name for name in weights.keys())  # noqa: SIM118
    except (SafetensorError, OSError):  # Loading the model says what is wrong with the file.
        return False
