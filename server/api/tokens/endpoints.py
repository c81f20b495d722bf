"""Text to token ids and back, and a conversation's prompt."""

from typing import Annotated

from mlx_fill.server.api.http.limits import at_most
from mlx_fill.server.api.http.wire import Json
from mlx_fill.server.api.service.backend import Backend
from mlx_fill.server.api.shared.fields import Body, Many, TokenId
from mlx_fill.server.values.conversation import Conversation


class TokenizeRequest(Body):
    model: str = ""
    prompt: Annotated[str, at_most("tokenize_characters")]


class DetokenizeRequest(Body):
    model: str = ""
    tokens: Many[TokenId] = ()


def tokenize(backend: Backend, request: TokenizeRequest) -> Json:
    return _counted(backend, backend.encode(request.prompt))


def detokenize(backend: Backend, request: DetokenizeRequest) -> Json:
    return {"prompt": backend.decode(request.tokens)}


def render(backend: Backend, conversation: Conversation) -> Json:
    prompt, tokens = backend.render(conversation)
    return {"prompt": prompt} | _counted(backend, tokens)


def count(backend: Backend, conversation: Conversation) -> Json:
    return {"input_tokens": len(backend.render(conversation)[1])}


def _counted(backend: Backend, tokens: list[int]) -> Json:
    return {"tokens": tokens, "count": len(tokens), "max_model_len": backend.context_tokens}
