"""Every setting of `mlx-fill serve`, declared once. Each is a flag, an MLX_FILL_* variable and a TOML key."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from mlx_fill.configs.http import HttpSettings

HostsBackend = Literal["ring", "jaccl", "jaccl-ring"]


class ModelSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str | None = Field(None, description="a Hugging Face id or a folder")
    chat_template: Path | None = Field(
        None, description="a jinja file to use in place of the model's template"
    )
    format: str | None = Field(
        None, description="a tool-call format's name or TOML file (default: detect it)"
    )
    trust_remote_code: bool = Field(False, description="run Python code that ships with the model")


class EngineSettings(BaseModel):
    adapter_path: Annotated[Path, AfterValidator(Path.expanduser)] | None = Field(
        None, description="a folder with an adapter that mlx_lm.lora trained"
    )
    fill: Literal["off", "strict", "all"] = Field("all", description="which known tokens skip their own pass")
    draft_model: str | None = Field(
        None, description="a small model with the same vocabulary, to guess prose"
    )
    cost_curve: Literal["m2-pro", "m4-pro"] | None = Field(
        None,
        description="plan guesses on a published Mac's costs, for estimates (default: measure this machine)",
    )
    max_batch: int = Field(16, ge=1, description="sequences that run at once")
    max_queue: int = Field(256, ge=1, description="sequences that may wait")
    prefill_chunk: int | None = Field(
        None, ge=1, description="the most prompt tokens in one pass (default: from the device and memory)"
    )
    stall_seconds: float = Field(
        30, gt=0, description="how long the engine may make no progress before the server exits"
    )
    memory_gb: float | None = Field(None, gt=0, description="memory for caches (default: from the device)")
    wired_gb: float | None = Field(
        None, ge=0, description="memory to keep wired on Metal (default: weights and caches)"
    )
    kv_bits: int | None = Field(
        None, ge=4, le=8, multiple_of=4, description="quantise KV caches to 4 or 8 bits"
    )
    cache_dir: Path | None = Field(None, description="a folder that keeps prompt caches across restarts")
    cache_dir_gb: float = Field(10, gt=0, description="the most that the cache folder may hold")


class ClusterSettings(BaseModel):
    hosts: str | None = Field(
        None, description="shard the model over these machines: H1,H2 or an MLX hostfile"
    )
    hosts_backend: HostsBackend | None = Field(
        None, description="how the machines exchange tensors (default: the hostfile's, or else ring)"
    )


class Settings(HttpSettings, ClusterSettings, EngineSettings, ModelSettings):
    pass
