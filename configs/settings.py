"""Every setting of `mlx-fill serve`, declared once. Each is a flag, an MLX_FILL_* variable and a TOML key."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from mlx_fill.configs.http import HttpSettings, Names

HostsBackend = Literal["ring", "jaccl", "jaccl-ring"]


def _from_json(value: object) -> object:
    """A flag or a variable holds JSON where the file has a table."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"it is not JSON: {error}") from None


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
        None,
        description="a draft head's folder or id, a small model with the same vocabulary, or none "
        "(default: the model's own head)",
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
    memory_gb: float | None = Field(
        None, gt=0, description="memory for a model's caches (default: from the device)"
    )
    wired_gb: float | None = Field(
        None, ge=0, description="memory to keep wired on Metal (default: weights and caches)"
    )
    idle_seconds: float | None = Field(
        None, ge=0, description="unload a model after this long without a request (default, or 0: never)"
    )
    kv_bits: int | None = Field(
        None, ge=4, le=8, multiple_of=4, description="quantise KV caches to 4 or 8 bits"
    )
    cache_dir: Path | None = Field(None, description="a folder that keeps prompt caches across restarts")
    cache_dir_gb: float = Field(10, gt=0, description="the most that the cache folder may hold")


class DefaultSettings(BaseModel):
    """For requests that have no value of their own."""

    temperature: float | None = Field(None, ge=0, le=2, description="a default for requests")
    top_p: float | None = Field(None, gt=0, le=1, description="a default for requests")
    top_k: int | None = Field(None, ge=0, lt=2**31, description="a default for requests; 0 switches it off")
    min_p: float | None = Field(None, ge=0, le=1, description="a default for requests")
    max_tokens: int | None = Field(
        None, ge=1, description="the longest reply to a request that sets no limit"
    )
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = Field(
        None, description="a default for requests; none switches thinking off"
    )
    chat_template_kwargs: Annotated[dict[str, Any] | None, BeforeValidator(_from_json)] = Field(
        None, description="default variables for the chat template, as a JSON object"
    )
    context_tokens: int | None = Field(
        None, ge=2, description="limit a prompt and its reply to this many tokens (default: what fits)"
    )


class ModelTable(DefaultSettings, EngineSettings, ModelSettings):
    """`[models.NAME]` in the file. Whatever it leaves out is as for the whole server."""

    aliases: Names = ()
    pin: bool = False


class ClusterSettings(BaseModel):
    hosts: str | None = Field(
        None, description="shard the model over these machines: H1,H2 or an MLX hostfile"
    )
    hosts_backend: HostsBackend | None = Field(
        None, description="how the machines exchange tensors (default: the hostfile's, or else ring)"
    )


class Settings(HttpSettings, ClusterSettings, DefaultSettings, EngineSettings, ModelSettings):
    total_memory_gb: float | None = Field(
        None, gt=0, description="memory for all models' weights and caches (default: the device's)"
    )
    # Without a description, a setting has no flag and no variable.
    more_models: tuple[str, ...] = ()
    models: dict[str, ModelTable] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _split_models(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(names := values.get("model"), list):
            return values | {"model": next(iter(names), None), "more_models": names[1:]}
        return values
