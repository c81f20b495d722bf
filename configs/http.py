"""Settings of the HTTP side."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, SecretStr


def _split_commas(value: object) -> object:
    return [word.strip() for word in value.split(",") if word.strip()] if isinstance(value, str) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]


class HttpSettings(BaseModel):
    host: str = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(8080, ge=0, le=65535, description="the port to listen on; 0 picks a free one")
    api_key: SecretStr | None = Field(None, min_length=1, description="the key that every request must carry")
    allow_no_key: bool = Field(False, description="listen beyond loopback without an API key")
    allowed_hosts: Names = Field(
        (), description="more Host names to answer, comma-separated; * is a wildcard"
    )
    allowed_origins: Names = Field(
        (), description="more origins that may call, comma-separated; * is a wildcard: https://*.example.com"
    )
    heartbeat_seconds: float = Field(5, gt=0, description="the longest silence in a stream")
    drain_seconds: float = Field(10, ge=0, description="how long open requests may run on after a signal")
    log_requests: Annotated[Path, AfterValidator(Path.expanduser)] | None = Field(
        None, description="a file in which to record conversations, with their text, for replay and training"
    )
