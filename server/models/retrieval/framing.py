"""Turns texts into a model's tokens: framed by its special tokens, and within its limit."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from mlx_fill.server.engine.encoders.batches import TokenizedText
from mlx_fill.server.values.conversation import RequestError
from mlx_fill.server.values.retrieval import RerankTask

_CHARACTERS_AT_ONCE = 100_000

# The words on which Qwen3's rerankers were trained. Under any others their scores mean little.
_JUDGE_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_JUDGE_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_JUDGE_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


@dataclass(frozen=True, slots=True)
class Frame:
    """The tokens before a text, between it and the second of a pair, and after both."""

    opening: list[int]
    middle: list[int]
    closing: list[int]
    has_types: bool = False

    @property
    def tokens(self) -> int:
        return len(self.opening) + len(self.middle) + len(self.closing)

    def around(self, first: Sequence[int], second: Sequence[int] = ()) -> TokenizedText:
        head = [*self.opening, *first, *self.middle]
        ids = np.array([*head, *second, *self.closing], np.int32)
        return TokenizedText(ids, len(head) if self.has_types else None)


def tokenizer_frame(tokenizer: Any, *, pair: bool) -> Frame:
    """Found by seeing what the tokenizer puts round a sample."""
    sample = tokenizer.backend_tokenizer.encode("a", "b" if pair else None)
    parts: list[list[int]] = [[]]
    tagged = zip(sample.ids, sample.sequence_ids, strict=True)
    for text, tokens in groupby(tagged, key=lambda item: item[1]):
        if text is None:
            parts[-1] += [token for token, _ in tokens]
        else:
            parts.append([])
    has_types = "token_type_ids" in tokenizer.model_input_names and any(sample.type_ids)
    return Frame(parts[0], parts[1] if pair else [], parts[-1], has_types)


def judge_frame(tokenizer: Any) -> Frame:
    parts = (_JUDGE_OPENING, "<Document>:", _JUDGE_CLOSING)
    opening, middle, closing = (tokenizer.encode(part, add_special_tokens=False) for part in parts)
    return Frame(opening, middle, closing)


def judge_texts(task: RerankTask) -> tuple[str, list[str]]:
    """What goes into `judge_frame`. The prompt is cut where no token can span the cut."""
    query = f"<Instruct>: {task.instruction or _JUDGE_INSTRUCTION}\n<Query>: {task.query}\n"
    return query, [f" {document}" for document in task.documents]


def tokenize(backend: Any, texts: Sequence[str], cancelled: threading.Event) -> Iterator[list[int]]:
    """A few texts at a time, so that a refusal comes early and little is held."""
    start = characters = 0
    for stop, text in enumerate(texts, 1):
        characters += len(text)
        if characters >= _CHARACTERS_AT_ONCE or stop == len(texts):
            if cancelled.is_set():
                raise CancelledError
            # Only the batch calls release the GIL.
            for encoding in backend.encode_batch_fast(list(texts[start:stop]), add_special_tokens=False):
                yield encoding.ids
            start, characters = stop, 0


def share_room(query: int, document: int, room: int) -> tuple[int, int]:
    """How many tokens each keeps. As in transformers, the longer one is cut first."""
    half = (room + (query > document)) // 2
    kept = min(query, max(room - document, half))
    return kept, min(document, room - kept)


def too_long(param: str, tokens: int, limit: int) -> RequestError:
    return RequestError(
        f"{param}: this model's maximum context length is {limit} tokens, and this comes to {tokens}. "
        'Split the text, or send "truncate": true to keep only its beginning.',
        param,
        "context_length_exceeded",
    )
