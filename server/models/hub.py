"""Finds a model's folder: on this machine, or on Hugging Face. No wait for the network is endless."""

import logging
import re
import shlex
import threading
from concurrent.futures import Future, wait
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import httpx2
from huggingface_hub import constants, is_offline_mode, model_info, set_client_factory, snapshot_download
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils._http import default_client_factory
from huggingface_hub.utils.tqdm import disable_progress_bars

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.files import read_json

logger = logging.getLogger(__name__)

# How long the hub has to name a model's newest revision. A model and its draft model wait in turn.
CACHED_WAIT_SECONDS = 1.5
UNCACHED_WAIT_SECONDS = 20.0

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "original/*"]
_WEIGHTS = "model*.safetensors"
_PROJECTIONS = "*_Dense/model.safetensors"  # Some embedding models end in these.
_HEADS = ("mtp.safetensors", "mtp/*.safetensors", "head/*.safetensors")
_ADAPTER_CONFIG = "adapter_config.json"
_FROM_PEFT = "is an adapter in PEFT's format. Merge it into its model with PEFT, and serve the result."
_GGUF_NAME = re.compile(r"[-_.]gguf(:\w+)?$", re.IGNORECASE)  # A file, or a repository of them.
# A captive portal answers with a page that is not JSON, which is a `ValueError`.
_HUB_FAULTS = (OSError, httpx2.HTTPError, ValueError)


def locate(model: str, *, weights: bool, code: bool) -> Path:
    """The model's folder, downloaded or brought up to date first if `model` is a Hugging Face id."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if _GGUF_NAME.search(model):
            raise _is_gguf(model)
        try:
            folder = _from_hub(_Files(model, weights, code))
        except HFValidationError:
            raise UserError(f"{model!r} is neither a folder nor a Hugging Face id.") from None
        except _HUB_FAULTS as error:
            raise UserError(
                f"{model!r} is not a folder, is not fully cached, and Hugging Face does not serve it: "
                f"{_first_line(error)}"
            ) from None
    if any(folder.glob("*.gguf")) and not any(folder.glob("*.safetensors")):
        raise _is_gguf(model)
    if (folder / "config.json").is_file():
        return folder
    if (folder / _ADAPTER_CONFIG).is_file():
        raise _is_adapter(model, folder)
    raise UserError(f"{model!r} is not an MLX or transformers model: it has no config.json.")


def check_adapter(folder: Path) -> None:
    if (folder / _ADAPTER_CONFIG).is_file() and "peft_type" in read_json(folder / _ADAPTER_CONFIG):
        raise UserError(f"{folder} {_FROM_PEFT}")
    for name in (_ADAPTER_CONFIG, "adapters.safetensors"):
        if not (folder / name).is_file():
            raise UserError(
                f"--adapter-path takes the folder that mlx_lm.lora wrote, and {folder} has no {name}."
            )


def _is_adapter(model: str, folder: Path) -> UserError:
    config = read_json(folder / _ADAPTER_CONFIG)
    if "peft_type" in config:
        return UserError(f"{model!r} {_FROM_PEFT}")
    command = shlex.join(
        ["mlx-fill", "serve", str(config.get("model") or "MODEL"), "--adapter-path", str(folder)]
    )
    return UserError(f"{model!r} is a LoRA adapter, which needs the model that it was trained on: {command}")


def _is_gguf(model: str) -> UserError:
    return UserError(
        f"{model!r} is in GGUF, llama.cpp's format, which this server does not read. "
        "Serve the same model's MLX or safetensors version; most are under mlx-community on Hugging Face."
    )


@dataclass(frozen=True, slots=True)
class _Files:
    """Those of a model's files that are wanted."""

    model: str
    weights: bool
    code: bool

    def fetch(self, revision: str | None = None, *, offline: bool = False) -> Path:
        """Without a revision, it also records the newest one as the cached copy."""
        patterns = [*_SMALL_FILES]
        if self.weights:
            patterns += [_WEIGHTS, _PROJECTIONS, *_HEADS]
        if self.code:
            patterns.append("*.py")
        with nullcontext() if self.weights else disable_progress_bars():
            folder = snapshot_download(
                self.model,
                revision=revision,
                local_files_only=offline,
                allow_patterns=patterns,
                ignore_patterns=_OTHER_RUNTIMES,
            )
        return Path(folder)

    def cached(self) -> Path | None:
        try:
            folder = self.fetch(offline=True)
        except LocalEntryNotFoundError:
            return None
        # The library can tell that files are missing only if their list was cached with them.
        is_whole = (folder / "config.json").is_file() and (not self.weights or has_every_shard(folder))
        return folder if is_whole else None


def has_every_shard(folder: Path) -> bool:
    names = [path.name for path in folder.glob(_WEIGHTS) if path.name != "model-mtp.safetensors"]
    totals = [int(total) for name in names for total in re.findall(r"-of-(\d+)\.", name)]
    return len(names) >= max(totals, default=1)


def _from_hub(files: _Files) -> Path:
    _bound_every_request()
    cached = files.cached()
    if cached is None:
        logger.info("Fetching %s from Hugging Face", files.model)
        _newest_revision(files.model, UNCACHED_WAIT_SECONDS)
        return files.fetch()
    if is_offline_mode() or (revision := _revision_to_update_to(files.model)) is None:
        return cached
    try:
        folder = files.fetch(revision)
        if files.weights and folder != cached:
            files.fetch()  # Only now, so that an update that is cut short leaves a copy that works offline.
    except _HUB_FAULTS as error:
        _say_cached_copy_is_used(files.model, error)
        return cached
    return folder


@cache  # Start-up locates a model twice, and should wait once and get one revision.
def _revision_to_update_to(model: str) -> str | None:
    try:
        return _newest_revision(model, CACHED_WAIT_SECONDS)
    except _HUB_FAULTS as error:
        _say_cached_copy_is_used(model, error)
        return None


def _newest_revision(model: str, seconds: float) -> str | None:
    """Asks on a thread that can be left behind, since no socket timeout covers a name's look-up."""
    answer: Future[str | None] = Future()

    def ask() -> None:
        try:
            answer.set_result(model_info(model, timeout=2 * seconds).sha)
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    if not wait([answer], seconds).done:
        raise TimeoutError(f"no answer from {constants.ENDPOINT} in {seconds:g} s")
    return answer.result()


@cache
def _bound_every_request() -> None:
    """The library lists a model's files with no timeout. This one bounds silence, not a transfer's length."""

    def bound(request: httpx2.Request) -> None:
        timeouts = request.extensions["timeout"]
        for phase in ("connect", "read", "write"):
            timeouts[phase] = timeouts[phase] or constants.HF_HUB_DOWNLOAD_TIMEOUT

    def client() -> httpx2.Client:
        made = default_client_factory()
        made.event_hooks["request"].append(bound)
        return made

    set_client_factory(client)


def _say_cached_copy_is_used(model: str, error: Exception) -> None:
    logger.warning(
        "Using the cached copy of %s, as Hugging Face did not serve it: %s", model, _first_line(error)
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
