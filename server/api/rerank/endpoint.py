"""The request and the reply of `/v1/rerank`. One reply has the fields of Cohere's two versions and Jina's."""

import json
import threading
from typing import Annotated, Any, Protocol

import numpy as np
from pydantic import AliasChoices, BeforeValidator, Field

from mlx_fill.server.api.http.limits import at_most, enforce
from mlx_fill.server.api.http.wire import Json, new_id
from mlx_fill.server.api.shared.fields import Body, Many
from mlx_fill.server.values.conversation import RequestError
from mlx_fill.server.values.retrieval import EncoderOutput, RerankTask


class Reranker(Protocol):
    @property
    def name(self) -> str: ...

    def rerank(self, task: RerankTask, cancelled: threading.Event) -> EncoderOutput: ...


def _as_object(document: Any) -> Any:
    if not isinstance(document, str | dict):
        raise ValueError("must be text or an object")
    return {"text": document} if isinstance(document, str) else document


Candidate = Annotated[Json, BeforeValidator(_as_object, json_schema_input_type=str | Json)]


class RerankRequest(Body):
    model: str | None = None
    query: Annotated[str, Field(min_length=1), at_most("tokenize_characters")]
    documents: Annotated[Many[Candidate], at_most("texts")]
    top_n: int | None = Field(None, ge=1, validation_alias=AliasChoices("top_n", "top_k"))
    rank_fields: Annotated[Many[str], at_most("parts")] = ("text",)
    return_documents: bool = True
    max_tokens_per_doc: int | None = Field(None, ge=1)
    truncate: bool = Field(True, validation_alias=AliasChoices("truncate", "truncation"))
    instruction: Annotated[str, at_most("tokenize_characters")] | None = None
    raw_scores: bool = False

    def task(self) -> RerankTask:
        fields = tuple(dict.fromkeys(self.rank_fields))
        texts = [_text(document, fields, f"documents[{at}]") for at, document in enumerate(self.documents)]
        return RerankTask(self.query, texts, self.instruction, self.truncate, self.max_tokens_per_doc)


def _text(document: Json, fields: tuple[str, ...], param: str) -> str:
    """One field is read as it is. Several are read as lines of `name: value`."""
    values = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name in fields
        if (value := document.get(name)) is not None
    }
    if not values:
        wanted = f"{' or '.join(fields):.200}"
        raise RequestError(f"{param}: it has no {wanted}. Name the fields to read in rank_fields.", param)
    text = "\n".join(f"{name}: {value}" if len(fields) > 1 else value for name, value in values.items())
    try:
        enforce("tokenize_characters", len(text))
    except ValueError as error:
        raise RequestError(f"{param}: {error}", param) from None
    return text


def rerank(model: Reranker, request: RerankRequest, cancelled: threading.Event) -> Json:
    encoded = model.rerank(request.task(), cancelled)
    logits = encoded.values[:, 0].astype(np.float64)
    scores = logits if request.raw_scores else _sigmoid(logits)
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": request.documents[index]} if request.return_documents else {})
        for index in np.argsort(-logits, kind="stable")[: request.top_n].tolist()
    ]
    meta: Json = {"tokens": {"input_tokens": encoded.tokens}}
    if encoded.truncated:
        meta["warnings"] = [f"{encoded.truncated} of {len(logits)} pairs were cut to fit the model."]
    return {
        "id": new_id("rerank-"),
        "object": "list",
        "model": model.name,
        "results": results,
        "usage": {"prompt_tokens": encoded.tokens, "total_tokens": encoded.tokens},
        "meta": meta,
    }


def _sigmoid(logits: Any) -> Any:
    return np.exp(-np.logaddexp(0, -logits))  # In this form it cannot overflow.
