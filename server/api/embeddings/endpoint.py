"""The request and the reply of `/v1/embeddings`."""

import base64
import threading
from typing import Annotated, Any, Literal, Protocol

from pydantic import AliasChoices, BeforeValidator, Field

from mlx_fill.server.api.http.limits import at_most
from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.shared.fields import Body, Many, listed
from mlx_fill.server.values.retrieval import EmbeddingTask, EncoderOutput, Floats


class Embedder(Protocol):
    @property
    def name(self) -> str: ...

    def embed(self, task: EmbeddingTask, cancelled: threading.Event) -> EncoderOutput: ...


def _texts(value: Any) -> Any:
    """Nothing in a list of ids says whose they are, and another tokenizer's would give plausible nonsense."""
    first = value[0] if isinstance(value, list) else None
    if isinstance(first, int | list):
        raise ValueError(
            "send text, not token ids, which come from another tokenizer than this model's. "
            "In LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings"
        )
    return listed(value)


class EmbeddingsRequest(Body):
    model: str | None = None
    input: Annotated[
        Many[Annotated[str, at_most("tokenize_characters")]],
        at_most("texts"),
        BeforeValidator(_texts, json_schema_input_type=str | list[str]),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = None
    truncate: bool = Field(False, validation_alias=AliasChoices("truncate", "truncation"))
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # vLLM's. -1 is the model's limit.

    def task(self) -> EmbeddingTask:
        asked = self.truncate_prompt_tokens
        return EmbeddingTask(
            self.input,
            self.prompt_name,
            self.dimensions,
            truncate=self.truncate or bool(asked),
            max_tokens=None if asked == -1 else asked,
        )


def embed(model: Embedder, request: EmbeddingsRequest, cancelled: threading.Event) -> Json:
    encoded = model.embed(request.task(), cancelled)
    write = _as_base64 if request.encoding_format == "base64" else _as_floats
    return {
        "object": "list",
        "data": [
            {"object": "embedding", "index": index, "embedding": write(vector)}
            for index, vector in enumerate(encoded.values)
        ],
        "model": model.name,
        "usage": {"prompt_tokens": encoded.tokens, "total_tokens": encoded.tokens},
    }


def _as_floats(vector: Floats) -> Any:
    return vector.tolist()


def _as_base64(vector: Floats) -> Any:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()
