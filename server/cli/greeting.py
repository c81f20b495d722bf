"""What `mlx-fill serve` prints once it is ready."""

import json
import shlex
from collections.abc import Iterator

from mlx_fill.configs.settings import Settings
from mlx_fill.server.models.kinds import Kind
from mlx_fill.server.models.registry.chat_model import ChatModel
from mlx_fill.server.models.registry.registry import Registry

_SAMPLES: dict[Kind, tuple[str, dict[str, object]]] = {
    Kind.CHAT: (
        "chat/completions",
        {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 200},
    ),
    Kind.EMBEDDING: ("embeddings", {"input": "Hello."}),
    Kind.RERANK: ("rerank", {"query": "a pet", "documents": ["A ship.", "A cat."]}),
}


def greeting(registry: Registry, url: str, settings: Settings) -> str:
    first, *others = registry.models
    rows = [("Page", url.removesuffix("v1"))]
    if isinstance(first, ChatModel):
        rows += _about(first)
    if others:
        rows.append(("Budget", f"{_gigabytes(registry.budget_bytes)} for all models (--total-memory-gb)"))
    rows += [("On request", f"{model.found.offer.name} ({model.found.kind})") for model in others]
    name, (route, body) = first.found.offer.name, _SAMPLES[first.found.kind]
    body = body if first.found.kind is Kind.CHAT else {"model": name, **body}
    key = ' -H "Authorization: Bearer $MLX_FILL_API_KEY"' if settings.api_key else ""
    curl = f"curl {url}/{route}{key} -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
    lines = (f"  {label:<12}{text}" for label, text in rows)
    return "\n".join([f"Serving {name} at {url}", *lines, "Try it:", f"  {curl}"])


def _about(model: ChatModel) -> Iterator[tuple[str, str]]:
    card, settings, context = model.card, model.found.offer.settings, model.backend().context_tokens
    why = "all that the model has"
    if context < card.context_tokens:
        limit = "--context-tokens" if context == settings.context_tokens else "memory"
        why = f"limited by {limit}; the model has {card.context_tokens:,}"
    yield "Context", f"{context:,} tokens ({why})"
    yield "Memory", f"{_gigabytes(model.load().budget_bytes)} for caches"
    yield "Tool calls", card.detection.format.name if card.detection.reads_calls else "not supported"
    yield "Draft head", model.drafter or "none"
    yield "Images", "yes" if card.sees else "no"
    if settings.adapter_path:
        yield "Adapter", str(settings.adapter_path)


def _gigabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:.3g} GB"
