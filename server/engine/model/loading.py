"""Loads weights for the device at hand, and finds how much memory is left for caches."""

import hashlib
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import psutil
from mlx.utils import tree_flatten

from mlx_fill.configs.errors import UserError
from mlx_fill.configs.files import read_json
from mlx_fill.configs.settings import EngineSettings
from mlx_fill.server.engine.cache.folder import Fingerprint
from mlx_fill.server.engine.model.model import Model, Segment
from mlx_fill.server.engine.stock.adapters import apply_adapter
from mlx_fill.server.engine.stock.reused import load_config, load_model, sharded_load
from mlx_fill.server.engine.stock.states import Footprint

Module = nn.Module  # For callers that only pass one on.

GB = 10**9
# In half precision a vector's third digit moves with the shape of its batch, some encoders overflow, and the
# CPU back end has no BLAS. So only an encoder with more unquantised weights than this stays as stored.
MOST_WIDENED_WEIGHTS = 700_000_000
_CACHE_SHARE = 0.6  # Of the memory that the weights leave; a pass's activations need the rest.
_DECISIVE_FILES = ("[!.]*.safetensors", "[!.]*.py", "config.json", "tokenizer*", "vocab*", "merges*")
_UNREAD_FILES = ("consolidated*", "*_adapters.safetensors")  # A second copy, and checkpoints of training.
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True, slots=True)
class Memory:
    budget_bytes: int  # For everything that the ledger counts.
    scratch_bytes: int  # For attention's scores in one pass.


def on_cpu() -> bool:
    return mx.default_device() == mx.Device(mx.cpu)


def load_module(
    folder: Path, trust_remote_code: bool, sharded: bool = False, adapter: Path | None = None
) -> nn.Module:
    """With `sharded`, only this rank's part of the weights."""
    module = open_module(folder, trust_remote_code, sharded, adapter)
    for _, array in tree_flatten(module.parameters()):  # One at a time, so that no two copies of all exist.
        mx.eval(array)
    mx.clear_cache()
    return module


def open_module(
    folder: Path, trust_remote_code: bool, sharded: bool = False, adapter: Path | None = None
) -> nn.Module:
    """The module in the data types that it will run in, with no weight read yet."""
    try:
        if sharded:
            module, config = _load_shard(folder, trust_remote_code)
        else:
            module, config = load_model(folder, lazy=True, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, RuntimeError, TypeError, KeyError) as error:
        cause = str(error).strip().splitlines()[0].replace("trust_remote_code=True", "--trust-remote-code")
        raise UserError(f"Cannot {'shard' if sharded else 'load'} the model in {folder}: {cause}") from error
    if adapter:
        apply_adapter(module, adapter)
    if _widens(config, sum(4 * array.size for _, array in tree_flatten(module.parameters()))):
        module.set_dtype(mx.float32)
    return module


def _load_shard(folder: Path, trust_remote_code: bool) -> tuple[nn.Module, dict[str, Any]]:
    """mlx-lm would cut through a head to split a layer evenly, so such a model must be a pipeline."""
    group, config = mx.distributed.init(), load_config(folder)
    uneven = [
        f"{name} is {count}"
        for name, count in (config | config.get("text_config", {})).items()
        if name.endswith("_heads")
        and isinstance(count, int)
        and count % group.size()
        and group.size() % count
    ]
    # Without a tokenizer config, `sharded_load` would run the tokenizer's code unasked.
    trust = {"trust_remote_code": trust_remote_code}
    try:
        module, _, config = sharded_load(
            str(folder), group if uneven else None, return_config=True, tokenizer_config=trust, **trust
        )
    except ValueError as error:
        if not uneven:
            raise
        raise ValueError(
            f"{uneven[0]}, which {group.size()} machines cannot split evenly. {error}"
        ) from error
    return module, config


def estimate_weight_bytes(folder: Path, is_encoder: bool = False) -> int:
    """What a model will take once it is loaded, from its files' sizes."""
    files = (path for path in folder.rglob("*.safetensors") if not any(map(path.match, _UNREAD_FILES)))
    size = sum(path.stat().st_size for path in files if path.is_file())
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    config |= config.get("text_config") or {}
    is_half = (config.get("dtype") or config.get("torch_dtype")) in ("float16", "bfloat16")
    if is_encoder:
        widens = "quantization" not in config and size // 2 <= MOST_WIDENED_WEIGHTS
    else:
        widens = _widens(config, 2 * size)
    return 2 * size if is_half and widens else size


def _widens(config: dict[str, Any], wide_bytes: int) -> bool:
    """MLX's CPU back end has a BLAS only for float32, which is many times faster than half precision."""
    return (
        on_cpu()
        and "quantization" not in config
        and wide_bytes < 0.7 * device_bytes() - mx.get_active_memory()
    )


def cache_bytes(settings: EngineSettings, room_bytes: int) -> int:
    return int(settings.memory_gb * GB if settings.memory_gb else _CACHE_SHARE * room_bytes)


def capacity(footprint: Footprint, budget_bytes: int) -> int:
    """The longest sequence that fits."""
    if (tokens := footprint.tokens_within(budget_bytes)) < 2:
        raise UserError("No memory is left for a prompt: use a smaller model, or set --memory-gb.")
    return tokens


def claim_memory(settings: EngineSettings, room_bytes: int | None = None) -> Memory:
    """Divide a model's room, or else all that the loaded weights have left, and wire that much."""
    weights = mx.get_active_memory()
    free = max(device_bytes() - weights, 0) if room_bytes is None else room_bytes
    budget = cache_bytes(settings, free)
    if mx.metal.is_available() and not on_cpu():
        wired = weights + budget if settings.wired_gb is None else int(settings.wired_gb * GB)
        mx.set_wired_limit(min(wired, device_bytes()))
    return Memory(budget, max(free - budget, 0) // 2)


def time_passes(model: Model, widths: tuple[int, ...]) -> list[float]:
    """Seconds for one pass of each width."""
    cache, seconds = model.new_cache(), {}
    # The first pass allocates the cache, and on a GPU the first of each width also builds its kernels.
    for width in (1, *widths) if on_cpu() else (1, *widths, *widths):
        started = time.perf_counter()
        mx.eval(model.forward([Segment(cache, mx.arange(5, 5 + width), width)])[0].logits)
        seconds[width] = time.perf_counter() - started
    cache.forget_pass()
    return [seconds[width] for width in widths]


def fingerprint(
    folder: Path, module: nn.Module, kv_bits: int | None, adapter: Path | None = None
) -> Fingerprint:
    """Differs whenever stored caches would: with the weights, adapter, config, tokenizer or a data type."""
    dtypes = sorted({str(array.dtype) for _, array in tree_flatten(module.parameters())})
    files = sorted(path for path in folder.iterdir() if path.is_file())

    def of(paths: Iterable[Path]) -> str:
        digest = hashlib.sha256(f"{dtypes} {kv_bits}".encode())
        for path in paths:
            # Hashing gigabytes would slow every start; a file that was rewritten has a new time.
            stat = path.stat()
            digest.update(f"{path.name} {path.resolve()} {stat.st_size} {stat.st_mtime_ns}".encode())
        return digest.hexdigest()[:24]

    decisive = [path for path in files if any(path.match(name) for name in _DECISIVE_FILES)]
    if adapter:
        return Fingerprint(of([*decisive, adapter / "adapter_config.json", adapter / "adapters.safetensors"]))
    # Format 1 hashed every file, so its entries are from before or after the Finder left one.
    return Fingerprint(of(decisive), (of(files), of(path for path in files if path.name != ".DS_Store")))


def device_bytes() -> int:
    if not on_cpu():
        info = mx.device_info()  # Metal recommends a share of the memory; CUDA reports only the total.
        return int(info.get("max_recommended_working_set_size") or info["total_memory"])
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else ""
    return min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else 1 << 62)
