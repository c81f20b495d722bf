"""Finds a model's folder: on this machine, or on Hugging Face."""

from contextlib import nullcontext
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from mlx_fill.configs.errors import UserError

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")
_OTHER_RUNTIMES = ["onnx/*", "original/*"]
_WEIGHTS = "model*.safetensors"


def locate(model: str, *, weights: bool, code: bool) -> Path:
    """The model's folder, downloaded first if `model` is a Hugging Face id."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        patterns = [*_SMALL_FILES, *[_WEIGHTS] * weights, *["*.py"] * code]
        try:
            with nullcontext() if weights else disable_progress_bars():
                folder = Path(
                    snapshot_download(model, allow_patterns=patterns, ignore_patterns=_OTHER_RUNTIMES)
                )
        except HFValidationError:
            raise UserError(f"{model!r} is neither a folder nor a Hugging Face id.") from None
        except (HfHubHTTPError, LocalEntryNotFoundError, OSError) as error:
            cause = str(error).strip().splitlines()[0]
            raise UserError(
                f"{model!r} is not a folder, and Hugging Face does not serve it: {cause}"
            ) from None
    if not (folder / "config.json").is_file():
        raise UserError(f"{model!r} is not an MLX or transformers model: it has no config.json.")
    return folder
