"""Settings of the HTTP side."""

from pydantic import BaseModel, Field


class HttpSettings(BaseModel):
    host: str = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(8080, ge=0, le=65535, description="the port to listen on; 0 picks a free one")
